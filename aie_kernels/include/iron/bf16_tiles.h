// What the bf16 GEMMs share. They expand a record to 8x8 tiles [k][channel], ordered [k / 8][channel / 8].
#pragma once

#include "matmul.h"
#include "pairs.h"

namespace iron {

// Four values of K, from `k`, into the four tiles that hold them. `scaled` is given the weights of one k.
template <class Scaled>
IRON_INLINE void store_quad(uint8_t *tiles, unsigned k, const WeightPairs &upper, const WeightPairs &lower,
                            const Scaled &scaled) {
  const auto rows = [&](const WeightPairs &pair) IRON_ALWAYS {
    const auto [even, odd] = aie::interleave_unzip(pair.half[0], pair.half[1], 1);
    const auto [left, right] = aie::interleave_zip(scaled(even), scaled(odd), 8);
    return WeightPairs{left, right};
  };
  const WeightPairs first = rows(upper), second = rows(lower);
  uint8_t *to = tiles + k / 8 * 512 + k % 8 * 16;
  IRON_UNROLL
  for (unsigned half = 0; half < 2; ++half) {
    const auto [left, right] = aie::interleave_zip(first.half[half], second.half[half], 16);
    store(to + 256 * half, left);
    store(to + 256 * half + 128, right);
  }
}

// Eight values of each of four rows.
IRON_INLINE Bf16 load_tile(const uint8_t *x, unsigned pitch) {
  const auto row = [=](unsigned i) IRON_ALWAYS { return load<bfloat16, 8>(x + i * pitch); };
  return aie::concat(row(0), row(1), row(2), row(3));
}

// Adds to a band's sums the products of `count` tiles of K, which are Least or more. `x_tile(k, first_row)`
// gives four rows of x.
template <unsigned Least, class XTile>
IRON_INLINE void add_band(uint8_t *sums, const uint8_t *tiles, unsigned count, XTile x_tile) {
  using Mmul = aie::mmul<4, 8, 8, bfloat16, bfloat16>;
  Mmul c[kTilesPerBand][2];
  IRON_UNROLL
  for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
    c[i / 2][i % 2] = Mmul(load<float>(sums + 128 * i));
  IRON_PIPELINE_AT_LEAST (Least, k, count) {
    const Bf16 upper = x_tile(k, 0), lower = x_tile(k, 4);
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j, tiles += 128) {
      const auto b = load<bfloat16, 64>(tiles);
      c[j][0].mac(upper, b);
      c[j][1].mac(lower, b);
    }
  }
  IRON_UNROLL
  for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
    store(sums + 128 * i, c[i / 2][i % 2].to_vector<float>());
}

} // namespace iron
