// What the int8 kernels share. A slice of weights is 16 tiles [channel][k] of 8x8, ordered
// [k / 8][channel / 8]. IRON_ACTIVATIONS says what the scales of x cover.
//
// With a scale for each row, a group's sum and its scale are each exact in two limbs. With a scale for each
// slice, whose error is far larger than bf16's, the sum and the product of the scales get one limb each.
// All the kernels round the same values in the same order, so a row's bits do not depend on which one runs.
#pragma once

#include "record.h"

namespace iron {
namespace {

using Tile = aie::vector<int8_t, 64>;

template <bool Signed> struct CodeOf {
  using type = int8_t;
};
template <> struct CodeOf<false> {
  using type = uint8_t;
};
using Code = CodeOf<IRON_BITS == 8>::type;

constexpr Activations kActivations = Activations::IRON_ACTIVATIONS;
constexpr bool kShort = kActivations == Activations::kSlice;
constexpr bool kHasGroupScales = kScales != Scales::kNone && kScales != Scales::kChannel;
constexpr bool kIntegerSums = !kShort && !kHasGroupScales;

// A span is the values of K that are summed as integers before they are scaled.
constexpr unsigned kSpan = kShort && IRON_GROUP > kSlice ? kSlice : IRON_GROUP;
constexpr unsigned kSpansPerSlice = kSpan < kSlice ? kSlice / kSpan : 1;
constexpr unsigned kSlicesPerSpan = kSpan > kSlice ? kSpan / kSlice : 1;

// A span's sums stay below 2^22, so adding them to the bits of 1.5 * 2^23 makes them floats.
constexpr int kMagic = power_of_two(23) | 0x40;

template <unsigned N> IRON_INLINE aie::accum<accfloat, N> magic() {
  return aie::accum<accfloat, N>(aie::broadcast<int16_t, N>(kMagic).template cast_to<bfloat16>());
}

template <unsigned N> IRON_INLINE aie::accum<accfloat, N> from_biased(const aie::accum<acc32, N> &biased) {
  return aie::sub(biased.template cast_to<accfloat>(), magic<N>());
}

template <unsigned N> IRON_INLINE aie::accum<accfloat, N> as_floats(const aie::accum<acc32, N> &sums) {
  return from_biased(aie::add(sums, magic<N>().template cast_to<acc32>()));
}

struct Tiles {
  Tile tile[4];
};

// Eight runs of 32 bytes, two to a vector, as tiles [run][k].
IRON_INLINE Tiles to_tiles(const Tile &a, const Tile &b, const Tile &c, const Tile &d) {
  const auto [upper_even, upper_odd] = aie::interleave_unzip(a, b, 8);
  const auto [lower_even, lower_odd] = aie::interleave_unzip(c, d, 8);
  const auto [first, third] = aie::interleave_unzip(upper_even, lower_even, 8);
  const auto [second, fourth] = aie::interleave_unzip(upper_odd, lower_odd, 8);
  return {first, second, third, fourth};
}

// The bf16 in the upper half of each f32.
IRON_INLINE Bf16 upper_halves(const aie::vector<int16_t, 64> &floats) {
  return as_bf16(aie::filter_odd(floats, 1));
}

} // namespace
} // namespace iron
