// GGUF's blocks to bf16: (level(code) - zero point) * scale + offset, for each IRON_GROUP weights.
// `low` holds the low bits of the codes, in the file's own order. `side` holds their high bits likewise, and
// then an array for each factor that the scheme has, with a value a group: scale, offset, sub-scale,
// sub-offset.
#include <iron/factor.h>

using namespace iron;

namespace {

constexpr unsigned kGroups = IRON_TILE / IRON_GROUP;
constexpr unsigned kScalesAt = IRON_TILE * IRON_HIGH_BITS / 8;
constexpr unsigned kOffsetsAt = kScalesAt + kGroups * bits_of(IRON_SCALES) / 8;
constexpr unsigned kSubScalesAt = kOffsetsAt + 2 * kGroups * IRON_OFFSETS;
constexpr unsigned kSubOffsetsAt = kSubScalesAt + kGroups;

// A run of 16 bytes has its first 16 values in the low nibbles, so unpacking it alternates the two halves.
IRON_INLINE Bits in_order(const Bits &pairs) {
  const auto [first, second] = aie::interleave_unzip(pairs.extract<16>(0), pairs.extract<16>(1), 1);
  return aie::concat(first, second);
}

// Vector v of a plane, shifted left by `Up`. Value i of a run is field i / Run of byte i % Run.
template <unsigned Width, unsigned Run, int Up> IRON_INLINE Bits fields(const uint8_t *plane, unsigned v) {
  if constexpr (Width == 8) {
    return load<int8_t>(plane + kLanes * v).unpack();
  } else if constexpr (Run == 1) {
    const auto set = aie::mask<kLanes>::from_uint32(reinterpret_cast<const uint32_t *>(plane)[v]);
    return aie::select(aie::zeros<int16_t, kLanes>(), i16(1 << Up), set);
  } else if constexpr (Run == 16) {
    return in_order(load<uint8_t, 16>(plane + 16 * v).cast_to<uint4>().unpack().cast_to<int8_t>().unpack());
  } else {
    constexpr unsigned kAcross = Run / kLanes, kDeep = 8 / Width;
    const unsigned shift = v / kAcross % kDeep * Width;
    const uint8_t *from = plane + v / (kAcross * kDeep) * Run + v % kAcross * kLanes;
    const Bits bytes = load<uint8_t>(from).unpack().template cast_to<int16_t>();
    // Masking first leaves the shift nothing to round.
    const Bits field = aie::bit_and(i16(((1 << Width) - 1) << shift), bytes);
    return IntSum(field, Up).to_vector<int16_t>(shift);
  }
}

using Wide = aie::vector<int8_t, 2 * kLanes>;

// The table's entries First to First + 2^Depth - 1, chosen by the codes' lowest Depth bits.
template <unsigned First, unsigned Depth> IRON_INLINE Wide chosen(const aie::mask<2 * kLanes> (&bits)[4]) {
  if constexpr (Depth == 0) {
    constexpr int64_t kEntries = First < 8 ? IRON_TABLE_LOW : IRON_TABLE_HIGH;
    constexpr int8_t kLevel = int8_t(kEntries >> First % 8 * 8);
    return aie::broadcast<int8_t, 2 * kLanes>(kLevel);
  } else {
    return aie::select(chosen<First, Depth - 1>(bits), chosen<First + (1 << (Depth - 1)), Depth - 1>(bits),
                       bits[Depth - 1]);
  }
}

// By selects, since the chip's own lookup needs tables pinned to memory banks and has been miscompiled.
IRON_INLINE Wide looked_up(const Wide &codes) {
  const auto has = [&](int8_t bit) IRON_ALWAYS { return aie::ge(aie::bit_and(bit, codes), bit); };
  const aie::mask<2 * kLanes> bits[] = {has(1), has(2), has(4), aie::ge(codes, int8_t(8))};
  return chosen<0, 4>(bits);
}

// Calls `use(v, levels)` for each vector of a batch. bf16 holds level minus zero point exactly.
template <class Use> IRON_INLINE void for_each_vector(const uint8_t *low, const uint8_t *high, Use use) {
  constexpr bool kTable = IRON_TABLE_LOW != 0;
  constexpr unsigned kAtOnce = kTable ? 2 : 1;
  IRON_PIPELINE (turn, IRON_GROUP / kAtOnce) {
    const unsigned v = kAtOnce * turn;
    if constexpr (kTable) {
      const Wide both = looked_up(load<uint8_t>(low + 16 * v).cast_to<uint4>().unpack().cast_to<int8_t>());
      use(v, aie::to_float<bfloat16>(in_order(both.extract<kLanes>(0).unpack())));
      use(v + 1, aie::to_float<bfloat16>(in_order(both.extract<kLanes>(1).unpack())));
    } else {
      Bits codes = fields<IRON_LOW_BITS, IRON_LOW_RUN, 0>(low, v);
      if constexpr (IRON_HIGH_BITS != 0)
        codes = aie::bit_or(codes, fields<IRON_HIGH_BITS, IRON_HIGH_RUN, IRON_LOW_BITS>(high, v));
      if constexpr (IRON_ZERO != 0)
        codes = aie::sub(codes, i16(IRON_ZERO));
      use(v, aie::to_float<bfloat16>(codes));
    }
  }
}

// The scales or offsets of 32 groups. Two limbs hold every product exactly, but for the last bit of Q6_K's.
IRON_INLINE Limbs<2> group_factors(const uint8_t *of_block, const uint8_t *of_group) {
  const Limbs<2> block = split_scale<kF16>(of_block);
  if constexpr (IRON_SUB_SCALES) {
    const Bf16 group = aie::to_float<bfloat16>(load<int8_t>(of_group));
    const Sum product = aie::mac(aie::mul(group, block.limb[0]), group, block.limb[1]);
    return split_decoded<kF32>(split_halves(product.to_vector<float>()));
  }
  return block;
}

// For each lane of the batch's vector v, the limbs of its group.
IRON_INLINE Limbs<2> spread(const LimbTable<2> &table, unsigned v) {
  if constexpr (IRON_GROUP == kLanes)
    return table[v];
  const Limbs<2> a = table[2 * v], b = table[2 * v + 1];
  const auto second = aie::mask<kLanes>::from_uint32(0xffff0000);
  return {as_bf16(aie::select(as_bits(a.limb[0]), as_bits(b.limb[0]), second)),
          as_bf16(aie::select(as_bits(a.limb[1]), as_bits(b.limb[1]), second))};
}

// The 32 groups from `first` on.
template <Format Scales>
IRON_INLINE void dequantize_batch(const uint8_t *low, const uint8_t *side, unsigned first, uint8_t *out) {
  const uint8_t *high = side + first * IRON_GROUP * IRON_HIGH_BITS / 8;
  const LimbTable scales(group_factors(side + kScalesAt + 2 * first, side + kSubScalesAt + first));
#if IRON_OFFSETS
  const LimbTable offsets(group_factors(side + kOffsetsAt + 2 * first, side + kSubOffsetsAt + first));
#endif
  for_each_vector(low, high, [&](unsigned v, const Bf16 &level) IRON_ALWAYS {
    const Limbs<2> scale = spread(scales, v);
#if IRON_OFFSETS
    // Terms that cancel are multiples of 2^-22 of their size, so their sum is exact, on AIE2's adder too.
    const Limbs<2> offset = spread(offsets, v);
    const Sum large = aie::mac(Sum(offset.limb[0]), level, scale.limb[0]);
    const Sum small = aie::mac(Sum(offset.limb[1]), level, scale.limb[1]);
    store(out + 64 * v, narrow(aie::add(large, small)));
#else
    store(out + 64 * v, scaled(level, scale));
#endif
  });
}

// MXFP4's scale is 2^(byte - 128), for every byte. It is applied as two normal powers.
template <>
IRON_INLINE void dequantize_batch<kE8m0>(const uint8_t *low, const uint8_t *side, unsigned first,
                                         uint8_t *out) {
  const Bits byte = load<uint8_t>(side + first).unpack().cast_to<int16_t>();
  const Bits exponent = aie::min(aie::max(byte, i16(1)), i16(254));
  Table rest, power;
  rest.set(shift_left(aie::add(aie::sub(byte, exponent), i16(126)), 7));
  power.set(shift_left(exponent, 7));
  for_each_vector(low, side, [&](unsigned v, const Bf16 &level) IRON_ALWAYS {
    store(out + 64 * v, times_power(times_power(level, rest[v]), power[v]));
  });
}

} // namespace

extern "C" void dequant_blocks_bf16(Input low, Input side, Output out) {
  const Modes modes;
  IRON_NO_UNROLL
  for (unsigned first = 0; first < kGroups; first += kLanes)
    dequantize_batch<IRON_SCALES>(low + first * IRON_GROUP * IRON_LOW_BITS / 8, side, first,
                                  out + first * IRON_GROUP * 2);
}
