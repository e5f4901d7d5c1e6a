// What the int8 kernels share that multiply a band of eight rows at once, into tiles [row][channel] of 8x8.
#pragma once

#include "int8_matmul.h"

namespace iron {
namespace {

using Band = aie::mmul<kBandRows, 8, 8, int8_t, Code>;
using CodeTile = aie::vector<Code, 64>;
using IntTile = aie::accum<acc32, 64>;
using WideBf16 = aie::vector<bfloat16, 64>;
using WideSum = aie::accum<accfloat, 64>;

constexpr unsigned kSpanTiles = at_most(kSpan, kSlice) / 8; // of K, within a slice
constexpr unsigned kLimbs = kShort ? 1 : kScaleLimbs, kOffsetLimbs = kShort ? 1 : 2;

// A group's factors are its scale's limbs, and then its offset's or its separate zero points, 64 bytes each.
constexpr unsigned kGroupBytes = 256, kOffsetsAt = 128;

IRON_INLINE Tiles load_rows(const uint8_t *from, unsigned pitch) {
  const auto two = [=](unsigned row) IRON_ALWAYS {
    return aie::concat(load<int8_t>(from + row * pitch), load<int8_t>(from + (row + 1) * pitch));
  };
  return to_tiles(two(0), two(2), two(4), two(6));
}

// Eight channels' zero points in every row of a tile, for each eight of the 32.
IRON_INLINE Tiles spread(const aie::vector<int8_t, kLanes> &zeros) {
  const auto [left, right] = aie::interleave_zip(zeros, zeros, 8);
  const auto tile = [](const auto &pairs, unsigned i)
                        IRON_ALWAYS { return pairs.template extract<16>(i).template grow_replicate<64>(); };
  return {tile(left, 0), tile(left, 1), tile(right, 0), tile(right, 1)};
}

// A band's scales of x for one record, as bf16 [slice][row].
IRON_INLINE aie::vector<int16_t, 64> scales_by_slice(const uint8_t *x, unsigned pitch) {
  const auto four_rows = [=](unsigned first) IRON_ALWAYS {
    const auto row = [=](unsigned i) IRON_ALWAYS {
      return load<int16_t, 16>(x + (first + i) * pitch + kActivationScalesAt);
    };
    return as_bits(upper_halves(aie::concat(row(0), row(1), row(2), row(3))));
  };
  return aie::transpose(aie::concat(four_rows(0), four_rows(4)), 8, 8);
}

// Eight bf16 values, each in all of its own row of a tile.
IRON_INLINE WideBf16 along_rows(const uint8_t *from) {
  return aie::transpose(load<int16_t, 8>(from).grow_replicate<64>(), 8, 8).cast_to<bfloat16>();
}

template <unsigned N, unsigned M> IRON_INLINE void store_limbs(uint8_t *to, const Limbs<M> &limbs) {
  IRON_UNROLL
  for (unsigned i = 0; i < N; ++i)
    store_halves(to + 64 * i, as_bits(limbs.limb[i]));
}

IRON_INLINE void store_factors(uint8_t *to, const Record &record, unsigned group) {
  if constexpr (kShort)
    store_halves(to, as_bits(record.short_scale(group)));
  else
    store_limbs<kLimbs>(to, record.scale(group));
  if constexpr (IRON_OFFSETS) { // they will multiply kMidpoint times the sums of x
    Limbs<kOffsetLimbs> offset = split<kOffsetLimbs>(record.offset(group));
    IRON_UNROLL
    for (Bf16 &limb : offset.limb)
      limb = narrow(aie::mul(limb, constant<power_of_two(-kMidpointBits)>()));
    store_limbs<kOffsetLimbs>(to + kOffsetsAt, offset);
  }
}

IRON_INLINE WideSum difference(const IntTile &biased, const IntTile &other) {
  return aie::sub(biased.cast_to<accfloat>(), other.cast_to<accfloat>());
}

// The products of one span of x with a tile that is the same for all its k, on top of the magic number.
IRON_INLINE IntTile times_flat(const Tiles &x, unsigned half, const CodeTile &tile) {
  Band c(magic<64>().cast_to<acc32>());
  IRON_UNROLL
  for (unsigned s = 0; s < kSpanTiles; ++s)
    c.mac(x.tile[half * kSpanTiles + s], tile);
  return c.to_accum();
}

IRON_INLINE IntTile times_midpoint(const Tiles &x, unsigned half) {
  return times_flat(x, half, aie::broadcast<Code, 64>(kMidpoint));
}

// What the offsets multiply, given the result of `times_midpoint`.
IRON_INLINE WideBf16 scaled_sums(const IntTile &midpoints, const WideBf16 &x_scales) {
  return aie::mul(from_biased(midpoints).to_vector<bfloat16>(), x_scales).to_vector<bfloat16>();
}

// Adds one span's share to a tile of sums, where x has a scale for each slice.
IRON_INLINE WideSum add_short(WideSum total, const WideSum &values, const WideBf16 &x_scales,
                              const WideBf16 &scaled_sums, const uint8_t *factors) {
  const auto channels = [](const uint8_t *from)
                            IRON_ALWAYS { return load<bfloat16, 8>(from).grow_replicate<64>(); };
  const WideBf16 scales =
      kHasGroupScales ? aie::mul(channels(factors), x_scales).to_vector<bfloat16>() : x_scales;
  total = aie::mac(total, values.to_vector<bfloat16>(), scales);
  return IRON_OFFSETS ? aie::mac(total, channels(factors + kOffsetsAt), scaled_sums) : total;
}

} // namespace
} // namespace iron
