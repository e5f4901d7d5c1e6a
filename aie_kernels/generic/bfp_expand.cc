// Expands one record of integer weights to tiles of bfp16, for bfp_gemm.cc.
#include <iron/bfp.h>
#include <iron/int8_tiles.h>

using namespace iron;

namespace {

// One factor of each of 32 channels. Each fills its own row of a tile.
class SpreadFactor {
  alignas(64) uint8_t tiles[kTilesPerBand][128];

public:
  IRON_INLINE void set(const Bits &factors) {
    alignas(64) uint8_t plain[64];
    store_halves(plain, factors);
    IRON_PIPELINE (j, kTilesPerBand)
      store(tiles[j], along_rows(plain + 16 * j));
  }
  IRON_INLINE WideBf16 operator[](unsigned j) const { return load<bfloat16, 64>(tiles[j]); }
};

// The factors of a span are spread once, for all its tiles.
struct Factors {
  SpreadFactor scale, centre, offset;
};

// A code of under 8 bits, put in the mantissa of 128.0, reads as 128 more.
constexpr int kExcess = IRON_BITS < 8 ? 128 : 0;

IRON_INLINE WideBf16 as_floats(const Codes &codes) {
  if constexpr (kExcess) {
    const auto [low, high] = aie::interleave_zip(codes, aie::broadcast<uint8_t, 64>(power_of_two(7) >> 8), 1);
    return aie::concat(low, high).cast_to<bfloat16>();
  } else {
    return aie::to_float<bfloat16>(codes.cast_to<int8_t>());
  }
}

// The weights of a record need not be finite, and bfp16 must be. So a channel's first such factor goes to the
// state, from where it spoils the channel's sums, and zero stands in for it here.
IRON_INLINE Bits finite(const Bf16 &factor, uint8_t *spoiled) {
  const Bits bits = as_bits(factor);
  const auto is_wild = aie::ge(aie::bit_and(kMagnitude, bits), i16(power_of_two(119)));
  store(spoiled, aie::select(load<int16_t>(spoiled), kNan, is_wild));
  return aie::select(bits, i16(0), is_wild);
}

IRON_INLINE void keep_factors(Factors &to, const Record &record, unsigned group, uint8_t *spoiled) {
  if constexpr (kHasGroupScales)
    to.scale.set(finite(record.short_scale(group), spoiled));
  if constexpr (IRON_ZEROS)
    to.centre.set(as_bits(aie::to_float<bfloat16>(aie::add(record.zeros(group).unpack(), i16(kExcess)))));
  if constexpr (IRON_OFFSETS)
    to.offset.set(finite(narrow(record.offset(group)), spoiled));
}

// Tiles are [channel][k], in the order of their use: within a slice [k / 8 % 2][channel / 8][k / 16], since
// that is how codes share their bytes.
struct Work {
  uint8_t tiles[kSlices][4 * kTilesPerBand * kBfpTileBytes];
  uint8_t spoiled[64]; // bf16: NaN or zero for each channel
  Factors factors[2];  // of the present slice's spans
};

static_assert(sizeof(Work) == 12352);

// The factors of eight channels.
class TileFactors {
  const WideBf16 one = aie::broadcast<int16_t, 64>(kOne).cast_to<bfloat16>();
  const WideBf16 scale, centre, offset;

public:
  IRON_INLINE TileFactors(const Factors &of_span, unsigned j)
      : scale(kHasGroupScales ? of_span.scale[j] : one),
        centre(IRON_ZEROS ? of_span.centre[j]
                          : aie::broadcast<bfloat16, 64>(bfloat16(float(kExcess + kMidpoint)))),
        offset(IRON_OFFSETS ? of_span.offset[j] : one) {}

  IRON_INLINE WideSum weights(const Codes &codes) const {
    WideSum values = aie::mul(as_floats(codes), scale);
    if constexpr (IRON_ZEROS || kExcess + kMidpoint != 0)
      values = aie::msc(values, centre, scale);
    return IRON_OFFSETS ? aie::mac(values, offset, one) : values;
  }
};

IRON_INLINE void expand_slice(const uint8_t *codes, const Factors *factors, Output tiles) {
  BfpWriter out(as_bfp(tiles));
  IRON_PIPELINE (pair, 2 * kTilesPerBand) {
    const auto [first, second] = load_pair<IRON_BITS>(codes, pair);
    const TileFactors lower(factors[0], pair % kTilesPerBand);
    out.push(lower.weights(first));
    if constexpr (kSpansPerSlice == 1)
      out.push(lower.weights(second));
    else
      out.push(TileFactors(factors[1], pair % kTilesPerBand).weights(second));
  }
}

} // namespace

extern "C" void IRON_TAGGED(bfp_expand)(Input w, Output work_bytes, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Work &work = *reinterpret_cast<Work *>(work_bytes);
  Record::Room room;
  const Record record(w, state, room);
  if (state.is_first_record())
    clear<64>(work.spoiled);
  IRON_NO_UNROLL
  for (unsigned slice = 0; slice < record.slices; ++slice) {
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half)
      keep_factors(work.factors[half], record, (slice * kSlice + half * kSpan) / IRON_GROUP, work.spoiled);
    expand_slice(record.codes(slice), work.factors, work.tiles[slice]);
  }
  // The last record has already left the bias there.
  store(state.bias, aie::add(Sum(load<float>(state.bias)), load<bfloat16>(work.spoiled)).to_vector<float>());
}
