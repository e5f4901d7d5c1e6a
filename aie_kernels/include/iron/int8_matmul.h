// int8 matrix products over one group of K. Weights arrive as 8x8 tiles [channel][k], ordered [k / 8][channel
// / 8].
#pragma once

#include "formats.h"
#include "matmul.h"

namespace iron {

using Int8Tile = aie::vector<int8_t, 64>;
using Int8Band = aie::mmul<kBandRows, 8, 8, int8_t, int8_t>;
using Int8Row = aie::mmul<2, 8, 8, int8_t, int8_t>;

// One weight tile as mmul wants it, [k][channel]. int4 has room for its zero points, [channel][k], to be
// taken off here.
template <Format F> IRON_INLINE Int8Tile weight_tile(const uint8_t *from, const Int8Tile &zeros) {
  if constexpr (F == kInt4)
    return aie::transpose(aie::sub(load<uint8_t>(from).cast_to<uint4>().unpack().cast_to<int8_t>(), zeros), 8,
                          8);
  else
    return aie::transpose(load<int8_t, 64>(from), 8, 8);
}

// Expands the tiles of `Depth` values of K, with `zeros(j)` as the zero points of tile j of each four.
template <Format F, unsigned Depth, class Zeros>
IRON_INLINE void expand_tiles(const uint8_t *from, uint8_t *to, Zeros zeros) {
  IRON_NO_UNROLL
  for (unsigned k = 0; k < Depth; k += 8) {
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j, from += 2 * vector_bytes(F), to += 64)
      store(to, weight_tile<F>(from, zeros(j)));
  }
}

// Eight rows times `tile(k / 8, j)`, into four independent accumulators.
template <unsigned Depth, class Tile>
IRON_INLINE void multiply_band(Int8Band (&c)[kTilesPerBand], const uint8_t *x, Tile tile) {
  // Unrolled, every tile would be hoisted out of the loop over bands, and spill over the whole stack.
  IRON_NO_UNROLL
  for (unsigned step = 0; step < Depth / 8; ++step, x += 64) {
    const Int8Tile a = load<int8_t, 64>(x);
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      c[j].mac(a, tile(step, j));
  }
}

// One row times `tile(k / 8, j)`. The smallest mmul has two rows, so the row stands in it twice.
template <unsigned Depth, class Tile> IRON_INLINE IntSum multiply_row(const uint8_t *x, Tile tile) {
  Int8Row c[kTilesPerBand];
  IRON_UNROLL
  for (Int8Row &sum : c)
    sum = Int8Row(aie::zeros<acc32, 16>());
  IRON_UNROLL
  for (unsigned step = 0; step < Depth / 8; step += 2, x += 16) {
    const auto values = load<int8_t, 16>(x);
    const auto [first, second] = aie::interleave_zip(values, values, 8);
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j) {
      c[j].mac(first, tile(step, j));
      c[j].mac(second, tile(step + 1, j));
    }
  }
  const auto row = [&](unsigned j) IRON_ALWAYS { return c[j].to_vector<int32_t>().extract<8>(0); };
  return IntSum(aie::concat(row(0), row(1), row(2), row(3)));
}

// Adds a block's products with expanded tiles to its int32 sums.
template <unsigned Depth>
IRON_INLINE void accumulate_block(const uint8_t *x, const uint8_t *tiles, uint8_t *sums, const uint8_t *side,
                                  int32_t block) {
  sums += block * kBlockSumsBytes;
  for (unsigned band = live_bands(side, block); band > 0;
       --band, x += kBandRows * Depth, sums += kBandSumsBytes) {
    Int8Band c[kTilesPerBand];
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      c[j] = Int8Band(load<int32_t, 64>(sums + 256 * j));
    multiply_band<Depth>(c, x, [=](unsigned step, unsigned j) IRON_ALWAYS {
      return load<int8_t, 64>(tiles + 64 * (kTilesPerBand * step + j));
    });
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      store(sums + 256 * j, c[j].to_vector<int32_t>());
  }
}

} // namespace iron
