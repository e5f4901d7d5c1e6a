// Calls that fold a vector into one value. Each halves the vector until one lane is left.
#pragma once

#include "accum.hpp"
#include "elementwise.hpp"

namespace aie {

namespace host {

// No vector gets narrower than 16 lanes, which is what the model of the float adder takes.
template <unsigned Live, class V, class F> AIE_INLINE auto fold(V v, F combine) {
  constexpr unsigned N = kLength<V>;
  if constexpr (Live == 1)
    return +v[0];
  else if constexpr (N > 16)
    return fold<Live / 2>(combine(part<N / 2>(v, 0), part<N / 2>(v, 1)), combine);
  else
    return fold<Live / 2>(combine(v, permute<N, [](unsigned i) { return (i + Live / 2) % N; }>(v, v)),
                          combine);
}

template <bool Largest, class T, unsigned N> AIE_INLINE T extreme(const vector<T, N> &v) {
  for (unsigned live = N; live > 1; live /= 2)
    count_lanewise<T, 16>(2);
  count(kSlotM, 1);
  if constexpr (Integer<T>)
    return Largest ? __builtin_reduce_max(v.lanes_) : __builtin_reduce_min(v.lanes_);
  else
    return fold<N>(v.values(), [](auto a, auto b) __attribute__((always_inline)) {
      return (Largest ? a < b : b < a) ? b : a;
    });
}

} // namespace host

template <host::Real T, unsigned N> AIE_INLINE T reduce_max(const vector<T, N> &v) {
  return host::extreme<true>(v);
}

template <host::Real T, unsigned N> AIE_INLINE T reduce_min(const vector<T, N> &v) {
  return host::extreme<false>(v);
}

// The sum must fit T. Narrower integers than int32 may wrap or saturate on the chip.
template <host::Integer T, unsigned N> AIE_INLINE T reduce_add(const vector<T, N> &v) {
  host::count(host::kSlotM, 2 * __builtin_ctz(N) + 1);
  return __builtin_reduce_add(v.lanes_);
}

// bf16 is summed in f32, and rounded once.
template <host::OneOf<bfloat16, float> T, unsigned N>
  requires(N >= 8)
AIE_INLINE T reduce_add(const vector<T, N> &v) {
  host::count(host::kSlotM, 3 * __builtin_ctz(N) + 1);
  host::count(host::kSlotV, __builtin_ctz(N));
  const float sum = host::fold<N>(
      v.values(), [](auto a, auto b) __attribute__((always_inline)) { return host::add_floats(a, b); });
  if constexpr (__is_same(T, float))
    return sum;
  else
    return __builtin_bit_cast(bfloat16, host::narrow(host::lanes<float, 8>(sum))[0]);
}

} // namespace aie
