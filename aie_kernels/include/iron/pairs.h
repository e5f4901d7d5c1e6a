// The product of a few rows of bf16 activations with 32 channels, two values of K at a time.
#pragma once

#include "matmul.h"

#ifdef IRON_TWINS
#include <twins/pair_sums.hpp>
#endif

namespace iron {

// The weights [channel][k % 2] of one pair of K, for each half of the channels.
struct WeightPairs {
  Bf16 half[2];
};

IRON_INLINE WeightPairs load_pairs(const uint8_t *from) {
  return {load<bfloat16>(from), load<bfloat16>(from + 64)};
}

IRON_INLINE WeightPairs stream_pairs(const uint8_t *from) {
  return {load_streamed<bfloat16, kLanes>(from), load_streamed<bfloat16, kLanes>(from + 64)};
}

IRON_INLINE void store_pairs(uint8_t *to, const WeightPairs &pairs) {
  store(to, pairs.half[0]);
  store(to + 64, pairs.half[1]);
}

// A processor has an instruction for just this, so `cpu` has a twin of the class.
#ifdef IRON_TWINS
using aie::host::PairSums;
#else

// One row's sums. Those of even and of odd k lie side by side until the end, so no sum is horizontal.
class PairSums {
  Sum halves[2] = {aie::zeros<accfloat, kLanes>(), aie::zeros<accfloat, kLanes>()};

public:
  // So many rows' sums fit the accumulators at once.
  static constexpr unsigned kRowsAtOnce = 4;

  // `x` holds the bits of two activations.
  IRON_INLINE void add(const Bf16 (&weights)[2], int32_t x) {
    const Bf16 pairs = aie::broadcast<int32_t, kLanes / 2>(x).cast_to<bfloat16>();
    IRON_UNROLL
    for (unsigned i = 0; i < 2; ++i)
      halves[i] = aie::mac(halves[i], weights[i], pairs);
  }

  IRON_INLINE Sum total() const {
    const auto [even, odd] =
        aie::interleave_unzip(halves[0].to_vector<float>(), halves[1].to_vector<float>(), 1);
    return aie::add(Sum(even), Sum(odd));
  }
};

#endif

IRON_INLINE int32_t load_x_pair(const uint8_t *x, unsigned pair) {
  return reinterpret_cast<const int32_t *>(x)[pair];
}

} // namespace iron
