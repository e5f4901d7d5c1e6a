// `cpu`'s twin of `PairSums` in include/iron/pairs.h. It adds both products of a pair to one lane.
#pragma once

#include <aie_api/aie.hpp>

namespace aie::host {

class PairSums {
  static constexpr unsigned kRegisters = 32 / kDotLanes, kPerHalf = kRegisters / 2;

  // The instruction is slow to finish, so pairs take turns between two sets of sums.
  static constexpr bool kTakesTurns = kBf16Depth == 2;

  DotFloats sums[kRegisters] = {}, waiting[kRegisters] = {};

public:
  // Their sums take half of the registers.
  static constexpr unsigned kRowsAtOnce = kTakesTurns ? 4 : kRegisterBytes == 64 ? 8 : 2;

  AIE_INLINE void add(const vector<bfloat16, 32> (&weights)[2], int32 x) {
    const DotInts left = x;
    for_each<kRegisters>([&]<unsigned I>() __attribute__((always_inline)) {
      const DotInts right = part<kDotLanes>(reinterpret<int32>(weights[I / kPerHalf].lanes_), I % kPerHalf);
      if constexpr (kTakesTurns) {
        const DotFloats sum = dot(sums[I], right, left);
        sums[I] = waiting[I], waiting[I] = sum;
      } else {
        sums[I] = dot(dot(sums[I], right << 16, left << 16), right & ~0xffff, left & ~0xffff);
      }
    });
  }

  AIE_INLINE accum<accfloat, 32> total() const {
    const auto all = joined<kRegisters>(sums);
    return accum<accfloat, 32>(kTakesTurns ? all + joined<kRegisters>(waiting) : all);
  }

private:
  template <unsigned N> AIE_INLINE static lanes<float, N * kDotLanes> joined(const DotFloats *first) {
    if constexpr (N == 1)
      return *first;
    else
      return join(joined<N / 2>(first), joined<N / 2>(first + N / 2));
  }
};

} // namespace aie::host
