// Eight rows of bf16 values, as the tiles [row][value] of 8x8 that the chips multiply.
#pragma once

#include "kernel.h"

namespace iron {

template <unsigned N> struct RowTiles {
  aie::vector<int16_t, 64> of[N];
};

// Takes 16 values from each `row(i)`. Loading half a register from each spares a round of shuffles.
template <class Row> IRON_INLINE RowTiles<2> two_tiles(Row row) {
  const auto two = [&](unsigned i) IRON_ALWAYS {
    return aie::concat(load<int16_t, 16>(row(i)), load<int16_t, 16>(row(i + 1)));
  };
  const auto [upper_even, upper_odd] = aie::interleave_unzip(two(0), two(2), 8);
  const auto [lower_even, lower_odd] = aie::interleave_unzip(two(4), two(6), 8);
  return {aie::concat(upper_even, lower_even), aie::concat(upper_odd, lower_odd)};
}

IRON_INLINE RowTiles<2> two_tiles(const uint8_t *rows, unsigned pitch) {
  return two_tiles([=](unsigned i) IRON_ALWAYS { return rows + i * pitch; });
}

IRON_INLINE RowTiles<4> four_tiles(const uint8_t *rows, unsigned pitch) {
  const RowTiles<2> left = two_tiles(rows, pitch), right = two_tiles(rows + 32, pitch);
  return {left.of[0], left.of[1], right.of[0], right.of[1]};
}

} // namespace iron
