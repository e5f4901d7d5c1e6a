// aie::accumulate: a sum of vectors, each times one lane of another.
#pragma once

#include "accum.hpp"
#include "registers.hpp"

namespace aie {

namespace host {

template <unsigned N, unsigned C>
AIE_INLINE lanes<float, N> add_pair(lanes<float, N> sum, const vector<bfloat16, C> &factors, unsigned first,
                                    const vector<bfloat16, N> &x, const vector<bfloat16, N> &y) {
  // Each factor is extracted and broadcast. AIE2 takes both terms at once, 16 lanes of each side by side.
  count(kSlotM, kAie2 ? 5 + N / 16 : 4);
  count(kSlotV, kAie2 ? N / 16 : 2 * steps(N, 64));
#if IRON_SIM
  const lanes<float, N> left[] = {x.floats_, y.floats_};
  const lanes<float, N> right[] = {factors.floats_[first], factors.floats_[first + 1]};
  constexpr unsigned kAtOnce = kAie2 ? 2 : 1;
  for (unsigned i = 0; i < 2; i += kAtOnce)
    sum = multiply_add(sum, left + i, right + i, kAtOnce);
  return sum;
#else
#if defined(__AVX512BF16__)
  if constexpr (N > 32) {
    const auto half = [&](unsigned i) __attribute__((always_inline)) {
      return add_pair(part<N / 2>(sum, i), factors, first, x.template extract<N / 2>(i),
                      y.template extract<N / 2>(i));
    };
    return join(half(0), half(1));
  } else if (first % 2 == 0) {
    const DotInts pair = reinterpret<int32>(factors.lanes_)[first / 2];
    const auto both = reinterpret<int32>(
        permute<64, [](unsigned i) { return i % 2 * 32 + i / 2; }>(opaque(x.lanes_), opaque(y.lanes_)));
    return join(dot(part<16>(sum, 0), part<16>(both, 0), pair),
                dot(part<16>(sum, 1), part<16>(both, 1), pair));
  }
#elif defined(__AVX2__) && !defined(__AVX512BW__)
  // Several sums do not fit 16 registers. In this order one stays there, and the terms come from the stack.
  DotFloats parts[N / 8];
  __builtin_memcpy(parts, &sum, sizeof sum);
  for_each<2 * N / 8>(AIE_EACH(I) {
    constexpr unsigned kTerm = I / (N / 8), kPart = I % (N / 8);
    DotFloats part = multiply_add(parts[kPart], host::part<8>((kTerm ? y : x).floats_, kPart),
                                  DotFloats(factors.floats_[first + kTerm]));
    asm volatile("" : "+x"(part));
    parts[kPart] = part;
  });
  __builtin_memcpy(&sum, parts, sizeof sum);
  return sum;
#endif
  sum = multiply_add(sum, x.floats_, lanes<float, N>(factors.floats_[first]));
  return multiply_add(sum, y.floats_, lanes<float, N>(factors.floats_[first + 1]));
#endif
}

} // namespace host

// sum + factors[first] * x + factors[first + 1] * y + ..., for an even number of terms.
template <unsigned N, unsigned C, class... Rest>
  requires(N >= 32 && sizeof...(Rest) % 2 == 0)
AIE_INLINE accum<accfloat, N> accumulate(const accum<accfloat, N> &sum, const vector<bfloat16, C> &factors,
                                         unsigned first, const vector<bfloat16, N> &x,
                                         const vector<bfloat16, N> &y, const Rest &...rest) {
  const accum<accfloat, N> result(host::add_pair(sum.lanes_, factors, first, x, y));
  if constexpr (sizeof...(Rest) == 0)
    return result;
  else
    return accumulate<N>(result, factors, first + 2, rest...);
}

} // namespace aie
