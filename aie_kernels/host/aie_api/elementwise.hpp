// Lane-by-lane integer operations, comparisons and masks.
#pragma once

#include "vector.hpp"

namespace aie {

template <unsigned N> struct mask {
  host::lanes<int8, N> lanes_; // all ones where set

  AIE_INLINE mask operator&(const mask &other) const { return {lanes_ & other.lanes_}; }
  AIE_INLINE mask operator|(const mask &other) const { return {lanes_ | other.lanes_}; }
  AIE_INLINE mask operator~() const { return {~lanes_}; }
  AIE_INLINE bool empty() const { return __builtin_reduce_or(lanes_) == 0; }
};

// Defines NAME for two vectors and for a scalar and a vector. The scalar must have the lanes' own type.
#define AIE_BINARY(NAME, MOVES, RESULT)                                                                      \
  template <host::Integer T, unsigned N>                                                                     \
  AIE_INLINE auto NAME(const vector<T, N> &u, const vector<T, N> &v) {                                       \
    host::count_moves(MOVES * (u.bits() < 512 ? 512 : u.bits()));                                            \
    const auto a = u.lanes_, b = v.lanes_;                                                                   \
    return RESULT;                                                                                           \
  }                                                                                                          \
  template <host::Integer T, unsigned N> AIE_INLINE auto NAME(T a, const vector<T, N> &v) {                  \
    return NAME(host::constant<T, N>(a), v);                                                                 \
  }

// The same, and for a vector and a scalar.
#define AIE_EITHER_WAY(NAME, MOVES, RESULT)                                                                  \
  AIE_BINARY(NAME, MOVES, RESULT)                                                                            \
  template <host::Integer T, unsigned N> AIE_INLINE auto NAME(const vector<T, N> &v, T b) {                  \
    return NAME(v, host::constant<T, N>(b));                                                                 \
  }

AIE_BINARY(bit_and, 1, (vector<T, N>(a & b)))
AIE_BINARY(bit_or, 1, (vector<T, N>(a | b)))
AIE_EITHER_WAY(add, 1, (vector<T, N>(a + b)))
AIE_EITHER_WAY(sub, 1, (vector<T, N>(a - b)))
AIE_EITHER_WAY(min, 1, (vector<T, N>(__builtin_elementwise_min(a, b))))
AIE_EITHER_WAY(max, 1, (vector<T, N>(__builtin_elementwise_max(a, b))))
AIE_EITHER_WAY(lt, 1, mask<N>{host::convert<int8>(a < b)})
AIE_EITHER_WAY(ge, 1, mask<N>{host::convert<int8>(a >= b)})
AIE_EITHER_WAY(eq, 2, mask<N>{host::convert<int8>(a == b)})

#undef AIE_BINARY
#undef AIE_EITHER_WAY

// Gives `b` where the mask is set.
template <host::Integer T, unsigned N>
AIE_INLINE vector<T, N> select(const vector<T, N> &a, const vector<T, N> &b, const mask<N> &m) {
  host::count_moves(a.bits());
  return vector<T, N>(host::convert<T>(m.lanes_) != 0 ? b.lanes_ : a.lanes_);
}

template <host::Integer T, unsigned N>
AIE_INLINE vector<T, N> select(const vector<T, N> &a, T b, const mask<N> &m) {
  return select(a, host::constant<T, N>(b), m);
}

template <host::Integer T, unsigned N>
AIE_INLINE vector<T, N> select(T a, const vector<T, N> &b, const mask<N> &m) {
  return select(host::constant<T, N>(a), b, m);
}

template <host::Integer T, unsigned N> AIE_INLINE T reduce_max(const vector<T, N> &v) {
  host::count(host::kSlotM, 2 * __builtin_ctz(N) + 1);
  return __builtin_reduce_max(v.lanes_);
}

} // namespace aie
