// What the bf16 GEMMs share: how they lay out an expanded record, and multiply a band by it.
//
// AIE2 has a unit for tiles of bf16. AIE2P has none that is exact, and multiplies 64 lanes instead.
#pragma once

#include "matmul.h"
#include "pairs.h"

namespace iron {

#if __AIE_ARCH__ == 20

// The weights become 8x8 tiles [k][channel], ordered [k / 8][channel / 8]. This stores four values of K, from
// `k`. `scaled` is given the weights of one k.
template <bool IsDense, class Scaled>
IRON_INLINE void store_quad(uint8_t *expanded, unsigned k, const WeightPairs &upper, const WeightPairs &lower,
                            const Scaled &scaled) {
  const auto rows = [&](const WeightPairs &pair) IRON_ALWAYS {
    const auto [even, odd] = aie::interleave_unzip(pair.half[0], pair.half[1], 1);
    const auto [left, right] = aie::interleave_zip(scaled(even), scaled(odd), 8);
    return WeightPairs{left, right};
  };
  const WeightPairs first = rows(upper), second = rows(lower);
  uint8_t *to = expanded + k / 8 * 512 + k % 8 * 16;
  IRON_UNROLL
  for (unsigned half = 0; half < 2; ++half) {
    const auto [left, right] = aie::interleave_zip(first.half[half], second.half[half], 16);
    store(to + 256 * half, left);
    store(to + 256 * half + 128, right);
  }
}

// Adds to a band's sums its products with so many pairs of K. Dense weights may have any number, and
// the others whole slices of 32 values.
template <bool IsDense>
IRON_INLINE void add_band(uint8_t *sums, const uint8_t *x, unsigned pitch, const uint8_t *expanded,
                          unsigned pairs) {
  using Mmul = aie::mmul<4, 8, 8, bfloat16, bfloat16>;
  const unsigned turns = (pairs + 15) / 16 * 4;
  // Junk follows x, which even a weight of zero must not meet.
  alignas(64) int32_t masks[kLanes];
  if constexpr (IsDense) {
    store(reinterpret_cast<uint8_t *>(masks), aie::broadcast<int32_t, kLanes>(-1));
    IRON_NO_UNROLL
    for (unsigned pair = pairs; pair < 4 * turns; ++pair)
      masks[pair] = 0;
  }
  const auto four_rows = [&](unsigned k, unsigned first) IRON_ALWAYS {
    const auto row = [=](unsigned i)
                         IRON_ALWAYS { return load<int16_t, 8>(x + (first + i) * pitch + 16 * k); };
    const Bits values = aie::concat(row(0), row(1), row(2), row(3));
    if constexpr (IsDense) {
      const auto mask = load<int16_t, 8>(reinterpret_cast<const uint8_t *>(masks + 4 * k));
      return as_bf16(aie::bit_and(values, mask.template grow_replicate<kLanes>()));
    } else {
      return as_bf16(values);
    }
  };
  Mmul c[kTilesPerBand][2];
  IRON_UNROLL
  for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
    c[i / 2][i % 2] = Mmul(load<float>(sums + 128 * i));
  IRON_PIPELINE_AT_LEAST (4, k, turns) {
    const Bf16 upper = four_rows(k, 0), lower = four_rows(k, 4);
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j, expanded += 128) {
      const auto b = load<bfloat16, 64>(expanded);
      c[j][0].mac(upper, b);
      c[j][1].mac(lower, b);
    }
  }
  IRON_UNROLL
  for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
    store(sums + 128 * i, c[i / 2][i % 2].to_vector<float>());
}

#else

// The weights stay in pairs. Dense records are short enough to hold each vector twice, which saves a move.
template <bool IsDense, class Scaled>
IRON_INLINE void store_quad(uint8_t *expanded, unsigned k, const WeightPairs &upper, const WeightPairs &lower,
                            const Scaled &scaled) {
  const auto keep = [&](unsigned first, const WeightPairs &pair) IRON_ALWAYS {
    const auto [even, odd] = aie::interleave_unzip(pair.half[0], pair.half[1], 1);
    const auto [left, right] = aie::interleave_zip(scaled(even), scaled(odd), 1);
    if constexpr (IsDense) {
      store_pairs(expanded + 128 * first, {left, left});
      store_pairs(expanded + 128 * first + 128, {right, right});
    } else {
      store_pairs(expanded + 64 * first, {left, right});
    }
  };
  keep(k, upper);
  keep(k + 2, lower);
}

// An accumulator is [row of two][channel of 16][k % 2]. So a pair of x is broadcast once for two products,
// and four rows take four accumulators. Even and odd k meet at the end.
template <bool IsDense>
IRON_INLINE void add_band(uint8_t *sums, const uint8_t *x, unsigned pitch, const uint8_t *expanded,
                          unsigned pairs) {
  using TwoRows = aie::accum<accfloat, 64>;
  IRON_NO_UNROLL
  for (unsigned first = 0; first < kBandRows; first += 4) {
    TwoRows c[2][2]; // by rows, and by channels
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      c[i / 2][i % 2] = aie::zeros<accfloat, 64>();
    for_any_turns(pairs, [&](unsigned pair) IRON_ALWAYS {
      const auto row = [&](unsigned i) IRON_ALWAYS {
        return aie::broadcast<int32_t, 16>(load_x_pair(x + (first + i) * pitch, pair))
            .template cast_to<bfloat16>();
      };
      const aie::vector<bfloat16, 64> rows[] = {aie::concat(row(0), row(1)), aie::concat(row(2), row(3))};
      IRON_UNROLL
      for (unsigned half = 0; half < 2; ++half) {
        const auto weights =
            IsDense ? load<bfloat16, 64>(expanded + 256 * pair + 128 * half)
                    : load<bfloat16>(expanded + 128 * pair + 64 * half).template grow_replicate<64>();
        IRON_UNROLL
        for (unsigned i = 0; i < 2; ++i)
          c[i][half] = aie::mac(c[i][half], rows[i], weights);
      }
    });
    alignas(64) uint8_t halves[2][2][256];
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      store(halves[i / 2][i % 2], c[i / 2][i % 2].to_vector<float>());
    IRON_PIPELINE (j, kTilesPerBand) { // Each takes eight channels of the four rows.
      const auto row = [&](unsigned i) IRON_ALWAYS {
        return load<float, 16>(halves[i / 2][j / 2] + 128 * (i % 2) + 64 * (j % 2));
      };
      const auto [even, odd] =
          aie::interleave_unzip(aie::concat(row(0), row(1)), aie::concat(row(2), row(3)), 1);
      uint8_t *tile = sums + 256 * j + 32 * first;
      store(tile, aie::add(Sum(load<float>(tile)), aie::add(Sum(even), Sum(odd))).to_vector<float>());
    }
  }
}

#endif

} // namespace iron
