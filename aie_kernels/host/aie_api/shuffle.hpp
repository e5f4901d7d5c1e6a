// Calls that move lanes about.
#pragma once

#include "vector.hpp"

namespace aie {

namespace host {

template <class V> struct Pair {
  V first, second;
};

template <unsigned N> struct Step {
  static constexpr unsigned value = N;
};

// aie_api takes a power of two as an argument where clang needs a constant. After inlining, one branch is
// left.
template <unsigned Largest, class F> AIE_INLINE auto with_step(unsigned step, F f) {
  if constexpr (Largest > 1)
    if (step != Largest)
      return with_step<Largest / 2>(step, f);
  if (step != Largest)
    __builtin_trap();
  return f(Step<Largest>{});
}

// Where lane i of the even (or odd) chunks of `size` lanes is.
constexpr unsigned chunk_lane(unsigned i, unsigned size, unsigned odd) {
  return (i / size * 2 + odd) * size + i % size;
}

template <unsigned Odd, class T, unsigned N>
AIE_INLINE vector<T, N> chunks(const vector<T, N> &a, const vector<T, N> &b, unsigned step) {
  count_moves(a.bits());
  return vector<T, N>(with_step<(N < 16 ? N : 16)>(step, [&]<class S>(S) __attribute__((always_inline)) {
    return permute<N, [](unsigned i) { return chunk_lane(i, S::value, Odd); }>(a.lanes_, b.lanes_);
  }));
}

template <unsigned Half, class T, unsigned N>
AIE_INLINE vector<T, N> zipped(const vector<T, N> &a, const vector<T, N> &b, unsigned step) {
  count_moves(a.bits());
  return vector<T, N>(with_step<(N < 16 ? N : 16)>(step, [&]<class S>(S) __attribute__((always_inline)) {
    return permute<N, [](unsigned i) {
      const unsigned chunk = (i + Half * N) / S::value;
      return chunk % 2 * N + chunk / 2 * S::value + i % S::value;
    }>(a.lanes_, b.lanes_);
  }));
}

} // namespace host

// Takes `step` lanes, 16 at most, from a and from b in turn.
template <class T, unsigned N>
AIE_INLINE host::Pair<vector<T, N>> interleave_zip(const vector<T, N> &a, const vector<T, N> &b,
                                                   unsigned step) {
  return {host::zipped<0>(a, b, step), host::zipped<1>(a, b, step)};
}

// The inverse: the even and the odd chunks of a followed by b.
template <class T, unsigned N>
AIE_INLINE host::Pair<vector<T, N>> interleave_unzip(const vector<T, N> &a, const vector<T, N> &b,
                                                     unsigned step) {
  return {host::chunks<0>(a, b, step), host::chunks<1>(a, b, step)};
}

template <class T, unsigned N>
AIE_INLINE vector<T, N / 2> filter_even(const vector<T, N> &v, unsigned step = 1) {
  return host::chunks<0>(v.template extract<N / 2>(0), v.template extract<N / 2>(1), step);
}

template <class T, unsigned N>
AIE_INLINE vector<T, N / 2> filter_odd(const vector<T, N> &v, unsigned step = 1) {
  return host::chunks<1>(v.template extract<N / 2>(0), v.template extract<N / 2>(1), step);
}

// Lanes n and up of v, and then the first n of `fill`.
template <host::Real T, unsigned N>
AIE_INLINE vector<T, N> shuffle_down_fill(const vector<T, N> &v, const vector<T, N> &fill, unsigned n) {
  host::count_moves(v.bits());
  if (__builtin_constant_p(n) && n == N - 1) // a move by one lane, which need not go through memory
    return vector<T, N>(host::permute<N, [](unsigned i) { return i + N - 1; }>(v.lanes_, fill.lanes_));
  const typename vector<T, N>::Lanes both[] = {v.lanes_, fill.lanes_};
  typename vector<T, N>::Lanes lanes;
  __builtin_memcpy(&lanes, reinterpret_cast<const char *>(both) + n * sizeof(T), sizeof lanes);
  return vector<T, N>(lanes);
}

template <host::Real T, unsigned N>
AIE_INLINE vector<T, N> shuffle_down_rotate(const vector<T, N> &v, unsigned n) {
  return shuffle_down_fill(v, v, n);
}

template <class T, unsigned N>
AIE_INLINE vector<T, N> transpose(const vector<T, N> &v, unsigned rows, unsigned) {
  host::count_moves(v.bits());
  return vector<T, N>(host::with_step<8>(rows, [&]<class Rows>(Rows) __attribute__((always_inline)) {
    return host::permute<N, [](unsigned i) { return i % Rows::value * (N / Rows::value) + i / Rows::value; }>(
        v.lanes_, v.lanes_);
  }));
}

} // namespace aie
