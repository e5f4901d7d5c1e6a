// The twins of `score_wide` and `weigh` in generic/attention/products.cc, where there is no bf16 dot product.
//
// The originals hold more sums than a processor has registers. These hold four rows of two registers, and add
// the same terms in the same order, so the bits are the same.
#pragma once

#include <iron/attention.h>

#if !defined(__AVX512BF16__)
#define IRON_ATTENTION_TWINS

namespace iron::twins {
namespace {

using namespace aie::host;

constexpr unsigned kWidth = 2 * kDotLanes; // bf16 values in a register

template <unsigned N> AIE_INLINE void widen_to(float *to, const uint8_t *from) {
  store(reinterpret_cast<uint8_t *>(to), aie::vector<float, N>(load<bfloat16, N>(from).floats_));
}

// Four rows of sums. One register of each has the even columns and one the odd, as bf16 widens fastest so.
class QuadSums {
  using Row = lanes<float, kWidth>;
  DotFloats even[4] = {}, odd[4] = {};

public:
  AIE_INLINE void set(unsigned i, const uint8_t *from) {
    Row row;
    __builtin_memcpy(&row, from, sizeof row);
    even[i] = permute<kDotLanes, [](unsigned lane) { return 2 * lane; }>(row, row);
    odd[i] = permute<kDotLanes, [](unsigned lane) { return 2 * lane + 1; }>(row, row);
  }

  AIE_INLINE void get(unsigned i, uint8_t *to) const {
    const Row row =
        permute<kWidth, [](unsigned lane) { return lane % 2 * kDotLanes + lane / 2; }>(even[i], odd[i]);
    __builtin_memcpy(to, &row, sizeof row);
  }

  // Row i gains `factors[i * Apart + k]` times the k-th row of terms.
  template <unsigned Apart>
  AIE_INLINE void add(const float *factors, const uint8_t *terms, unsigned pitch, unsigned count) {
#pragma clang loop unroll_count(4)
    for (uintptr_t k = 0; k < count; ++k, terms += pitch) {
      DotInts pairs;
      __builtin_memcpy(&pairs, terms, sizeof pairs);
      const DotFloats low = reinterpret<float>(pairs << 16), high = reinterpret<float>(pairs & ~0xffff);
      for_each<4>([&]<unsigned I>() IRON_ALWAYS {
        const DotFloats factor = factors[I * Apart + k];
        even[I] = multiply_add(even[I], low, factor), odd[I] = multiply_add(odd[I], high, factor);
      });
    }
  }
};

AIE_INLINE void score_wide(Input keys, Input queries, Output cells) {
  alignas(64) float factors[8][kDepth];
  for (unsigned j = 0; j < 8; ++j)
    for (unsigned d = 0; d < kDepth; d += 32)
      widen_to<32>(factors[j] + d, keys + j * kPitch + 2 * d);
#pragma clang loop unroll(disable)
  for (unsigned block = 0; block < 2 * kRows / kWidth; ++block) {
    const unsigned row = block / 2 * kWidth, j = block % 2 * 4;
    QuadSums sums;
    for (unsigned limb = 0; limb < kLimbs; ++limb)
      sums.add<kDepth>(factors[j], queries + 2 * (limb * kDepth * kRows + row), 2 * kRows, kDepth);
    uint8_t *to = cells + row / 32 * sizeof(Work::cells[0]) + 128 * j + row % 32 * 4;
    for_each<4>([&]<unsigned I>() IRON_ALWAYS { sums.get(I, to + 128 * I); });
  }
}

AIE_INLINE void weigh(Input values, Input weights, Output to, Positions seen) {
  alignas(64) float factors[4][kShare];
  for (unsigned cell = seen.first / 8; cell < (seen.end + 7) / 8; ++cell)
    for_each<4>([&]<unsigned I>() IRON_ALWAYS {
      widen_to<8>(factors[I] + 8 * cell, weights + 64 * kCell * cell + 16 * I);
    });
#pragma clang loop unroll(disable)
  for (unsigned d = 0; d < kDepth; d += kWidth) {
    QuadSums sums;
    for_each<4>([&]<unsigned I>() IRON_ALWAYS { sums.set(I, to + 4 * (kDepth * I + d)); });
    sums.add<kShare>(factors[0] + seen.first, values + seen.first * kPitch + 2 * d, kPitch,
                     seen.end - seen.first);
    for_each<4>([&]<unsigned I>() IRON_ALWAYS { sums.get(I, to + 4 * (kDepth * I + d)); });
  }
}

} // namespace
} // namespace iron::twins

#endif
