// What attention's two online softmaxes share. A top is the score that has weight 1.
#pragma once

#include "wide.h"

namespace iron {

// A masked score, and the top before any is seen.
constexpr int32_t kHidden = (0x8000u | power_of_two(100)) << 16, kNoTop = (0x8000u | power_of_two(99)) << 16;

IRON_INLINE Sum load_sum(const uint8_t *from) { return Sum(load<float>(from)); }
IRON_INLINE void store_sum(uint8_t *to, const Sum &v) { store(to, v.to_vector<float>()); }

// Combines the `Count` neighbouring lanes of each query, and gives each of them the result.
template <unsigned Count, class F> IRON_INLINE Words across(Words v, F combine) {
  IRON_UNROLL
  for (unsigned step = 1; step < Count; step *= 2) {
    const auto [even, odd] = aie::interleave_unzip(v.extract<16>(0), v.extract<16>(1), step);
    const auto [low, high] = aie::interleave_zip(odd, even, step);
    v = combine(v, aie::concat(low, high));
  }
  return v;
}

IRON_INLINE Words larger(const Words &a, const Words &b) {
  const Words high = aie::max(a, b);
  return aie::select(high, aie::min(a, b), aie::lt(high, 0));
}

} // namespace iron
