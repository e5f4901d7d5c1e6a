// The maxima of 32 blocks of 32 values, in one vector.
#pragma once

#include "kernel.h"

namespace iron {

// Halves the lanes of each block, so that one vector holds twice the blocks. That is cheaper than reducing
// each.
template <unsigned Count, unsigned Stride, class Read> IRON_INLINE Bits fold(const uint8_t *from, Read read) {
  if constexpr (Count == 1) {
    return read(from);
  } else {
    const Bits a = fold<Count / 2, Stride>(from, read),
               b = fold<Count / 2, Stride>(from + Count / 2 * Stride, read);
    const auto [even, odd] = aie::interleave_unzip(a, b, 1);
    return aie::max(even, odd);
  }
}

// The blocks are `Stride` bytes apart, and `key` reads one as the integers to compare.
template <unsigned Stride, class Key> IRON_INLINE Bits block_maxima(const uint8_t *x, Key key) {
  alignas(64) uint8_t partial[8 * 64];
  IRON_PIPELINE (i, 8)
    store(partial + 64 * i, fold<4, Stride>(x + 4 * Stride * i, key));
  return fold<8, 64>(partial, [](const uint8_t *from) IRON_ALWAYS { return load<int16_t>(from); });
}

} // namespace iron
