// Reading a matmul's weights, in the format that the IRON_ macros give.
// iron/operators/matmul/layout.py is the other side of this.
#pragma once

#include "limbs.h"
#include "matmul.h"

namespace iron {
namespace {

enum class Scales { kNone, kBf16, kF16, kLimbs, kE8m0, kChannel, kSub8, kSub6 };

constexpr Scales kScales = Scales::IRON_SCALES;
constexpr bool kTwoLevels = kScales == Scales::kSub8 || kScales == Scales::kSub6;
constexpr unsigned kScaleLimbs = kScales == Scales::kBf16 || kScales == Scales::kE8m0 ? 1 : 2;
constexpr unsigned kScaleBits[] = {0, 16, 16, 32, 8, 32, 8, 6};

// Integer codes of under 8 bits are unsigned. This is their zero point, unless each group has its own.
constexpr int kMidpoint = IRON_MIDPOINT, kMidpointBits = kMidpoint ? __builtin_ctz(kMidpoint) : 0;

constexpr unsigned kBlockSlices = kTwoLevels                               ? kSlices
                                  : IRON_ZEROS || kScales == Scales::kE8m0 ? 2 * IRON_GROUP / kSlice
                                                                           : IRON_GROUP / kSlice;
constexpr unsigned kBlockGroups = kBlockSlices * kSlice / IRON_GROUP;
constexpr unsigned kScaleBytes = kScaleBits[int(kScales)] * kLanes / 8; // of one group
constexpr unsigned kScalesAt = kTwoLevels ? 64 * (1 + IRON_OFFSETS) : 0;
constexpr unsigned kZerosAt = kScalesAt + (1 + IRON_OFFSETS) * kBlockGroups * kScaleBytes;
constexpr unsigned kCodesAt = kZerosAt + IRON_ZEROS * kBlockGroups * kLanes;
constexpr unsigned kSliceBytes = kSlice * kLanes * IRON_BITS / 8;
constexpr unsigned kBlockBytes = kCodesAt + kBlockSlices * kSliceBytes;

using Codes = aie::vector<uint8_t, 64>;

struct CodePair {
  Codes first, second;
};

// Vectors `pair` and `8 + pair` of a slice's 16. Under 8 bits, they share the bytes of a plane of nibbles,
// which a plane of the higher bits follows. A caller that prefetches by itself has them not `IsStreamed`.
template <unsigned Bits, bool IsStreamed = true>
IRON_INLINE CodePair load_pair(const uint8_t *from, unsigned pair) {
  const auto vector = [=](unsigned i) IRON_ALWAYS {
    return IsStreamed ? load_streamed<uint8_t, 64>(from + 64 * i) : load<uint8_t, 64>(from + 64 * i);
  };
  if constexpr (Bits == 8) {
    return {vector(pair), vector(8 + pair)};
  } else {
    const auto bytes = vector(pair).template cast_to<uint4>().unpack();
    const auto [first, second] =
        aie::interleave_unzip(bytes.template extract<64>(0), bytes.template extract<64>(1), 1);
    if constexpr (Bits == 4) {
      return {first, second};
    } else {
      constexpr unsigned kVectors = 2 * (Bits - 4);
      constexpr uint8_t kField = (1 << (Bits - 4)) - 1;
      auto words = vector(8 + pair % kVectors).template cast_to<uint16_t>();
      if (pair >= kVectors)
        words = aie::downshift(words, pair / kVectors * (Bits - 4));
      const Codes high = words.template cast_to<uint8_t>();
      const auto raised = aie::upshift(aie::bit_and(kField, high).cast_to<uint16_t>(), 4);
      return {aie::bit_or(first, raised.cast_to<uint8_t>()),
              aie::bit_or(second, aie::bit_and(uint8_t(kField << 4), high))};
    }
  }
}

// Eight scales and eight minima from GGUF's twelve bytes. Four of each fill the low 6 bits of a byte. The
// others have their top bits above those, and their nibbles in the last four bytes.
IRON_INLINE void widen_six_bits(const uint8_t *from, uint8_t *to) {
  IRON_UNROLL
  for (unsigned i = 0; i < 2; ++i) {
    const auto [scale_nibbles, minimum_nibbles] = load_pair<4>(from + 256, i);
    IRON_UNROLL
    for (unsigned kind = 0; kind < 2; ++kind) {
      const auto words = load<uint16_t>(from + 128 * kind + 64 * i);
      const Codes top = aie::bit_and(uint8_t(0x30), aie::downshift(words, 2).cast_to<uint8_t>());
      store(to + 256 * kind + 64 * i, aie::bit_and(uint8_t(0x3f), words.cast_to<uint8_t>()));
      store(to + 256 * kind + 128 + 64 * i, aie::bit_or(top, kind ? minimum_nibbles : scale_nibbles));
    }
  }
}

#ifdef IRON_TWINS
using twins::load_f16;
#else
// With its sign. Exponent field 31 becomes 255, so what is not finite stays so.
IRON_INLINE Sum load_f16(const uint8_t *from) {
  const Bits bits = load<int16_t>(from), code = aie::bit_and(kMagnitude, bits);
  const Bits unit =
      aie::select(as_bits(constant<power_of_two(-15)>()), i16(power_of_two(97)), aie::ge(code, i16(0x7c00)));
  return f16_magnitude(code, with_sign(unit, bits));
}
#endif

// By doubling, as the chip cannot multiply an f32.
IRON_INLINE Sum times_midpoint(Sum v) {
  IRON_UNROLL
  for (int i = 0; i < kMidpointBits; ++i)
    v = aie::add(v, v);
  return v;
}

// A core's half of the present record. Groups and slices count from its start.
class Record {
  const uint8_t *start;
  const uint8_t *sub_scales = nullptr; // bytes, and after them those of the offsets

  IRON_INLINE const uint8_t *block_of(unsigned group) const {
    return start + group / kBlockGroups * kBlockBytes;
  }
  IRON_INLINE Sum add_factor(const Sum &sum, const Limbs<2> &of_block, unsigned index) const {
    const Bf16 sub = sub_factor(index);
    return aie::mac(aie::mac(sum, sub, of_block.limb[1]), sub, of_block.limb[0]);
  }
  IRON_INLINE Sum wide_scale(unsigned group) const {
    if constexpr (kTwoLevels)
      return add_factor(aie::zeros<accfloat, kLanes>(), block_scale, group);
    else
      return load_f16(scale_of(group));
  }

public:
  // Room for 6-bit factors as bytes.
  struct Room {
    alignas(64) uint8_t bytes[kScales == Scales::kSub6 ? 512 : 64];
  };

  const unsigned slices;
  Limbs<2> block_scale, block_offset; // of two levels

  // It leaves the bias and the channel scales, where the record has them, in the state.
  IRON_INLINE Record(const uint8_t *w, State &state, Room &room) : slices(state.slices()) {
    const unsigned half = state.command.half;
    const unsigned bytes = (slices + kBlockSlices - 1) / kBlockSlices * kCodesAt + slices * kSliceBytes;
    w += state.record_at;
    start = w + half * bytes;
    if (slices < kSlices && state.command.has_bias)
      copy<kRowSumsBytes>(state.bias, w + 2 * bytes + half * kRowSumsBytes);
    if (kScales == Scales::kChannel && slices > 0)
      copy<kRowSumsBytes>(state.channel_scales, start);
    if constexpr (kTwoLevels) {
      sub_scales = start + kScalesAt;
      block_scale = split<2>(load_f16(start));
      if constexpr (IRON_OFFSETS)
        block_offset = split<2>(load_f16(start + 64));
    }
    if constexpr (kScales == Scales::kSub6) {
      widen_six_bits(sub_scales, room.bytes);
      sub_scales = room.bytes;
    }
  }

  IRON_INLINE const uint8_t *codes(unsigned slice) const {
    return start + slice / kBlockSlices * kBlockBytes + kCodesAt + slice % kBlockSlices * kSliceBytes;
  }

  IRON_INLINE aie::vector<int8_t, kLanes> zeros(unsigned group) const {
    if constexpr (IRON_ZEROS)
      return load<int8_t>(block_of(group) + kZerosAt + group % kBlockGroups * kLanes);
    else
      return aie::broadcast<int8_t, kLanes>(kMidpoint);
  }

  // These say where the factors are stored. Of two levels, the groups' scales come before their offsets.
  IRON_INLINE const uint8_t *scale_of(unsigned group) const {
    return block_of(group) + group % kBlockGroups * kScaleBytes;
  }
  IRON_INLINE const uint8_t *sub_factors(unsigned index) const { return sub_scales + kLanes * index; }
  IRON_INLINE const uint8_t *block_factors(bool are_offsets) const { return start + (are_offsets ? 64 : 0); }

  IRON_INLINE Bf16 sub_factor(unsigned index) const {
    return aie::to_float<bfloat16>(load<int8_t>(sub_factors(index)));
  }

  // Exact, or to 17 bits. Channel scales are not among these: they wait for the end of the strip.
  IRON_INLINE Limbs<kScaleLimbs> scale(unsigned group) const {
    Limbs<kScaleLimbs> limbs;
    if constexpr (kScales == Scales::kE8m0) {
      const Bits code = load<uint8_t>(scale_of(group)).unpack().cast_to<int16_t>();
      const Bits power = aie::max(aie::upshift(code, 7), i16(0x40)); // code 0 is a subnormal
      limbs.limb[0] = as_bf16(aie::select(power, kNan, aie::ge(code, i16(255))));
    } else if constexpr (kScales == Scales::kBf16 || kScales == Scales::kLimbs) {
      limbs = load_limbs<kScaleLimbs>(scale_of(group));
    } else {
      limbs = split<kScaleLimbs>(wide_scale(group));
    }
    return limbs;
  }

  // The first of those limbs.
  IRON_INLINE Bf16 short_scale(unsigned group) const {
    if constexpr (kScaleLimbs == 1 || kScales == Scales::kLimbs)
      return scale(group).limb[0];
    else
      return narrow(wide_scale(group));
  }

  // What is added to (code - midpoint) * scale. Taken from there it is small, and so are its errors.
  IRON_INLINE Sum offset(unsigned group) const {
    const Sum shift = times_midpoint(wide_scale(group));
    if constexpr (kTwoLevels)
      return add_factor(shift, block_offset, kBlockGroups + group);
    else
      return aie::add(shift, load_f16(scale_of(group) + kBlockGroups * kScaleBytes));
  }
};

} // namespace
} // namespace iron
