// Lane-by-lane operations outside the accumulators: integer arithmetic, comparisons and masks.
#pragma once

#include "vector.hpp"

namespace aie {

template <unsigned N> struct mask {
  host::lanes<int8, N> lanes_ = 0; // all ones where set

  // Bit i is lane i.
  AIE_INLINE static mask from_uint32(unsigned bits)
    requires(N <= 32)
  {
    using Flags = host::lanes<bool, 32>;
    return {-host::part<N>(
        __builtin_convertvector(__builtin_bit_cast(Flags, bits), host::lanes<int8, 32>) & 1, 0)};
  }

  AIE_INLINE unsigned to_uint32() const
    requires(N == 32)
  {
    return __builtin_bit_cast(unsigned, __builtin_convertvector(lanes_ < 0, host::lanes<bool, 32>));
  }

  AIE_INLINE mask operator&(const mask &other) const { return {lanes_ & other.lanes_}; }
  AIE_INLINE mask operator|(const mask &other) const { return {lanes_ | other.lanes_}; }
  AIE_INLINE mask operator~() const { return {~lanes_}; }
  AIE_INLINE bool test(unsigned i) const { return lanes_[i] != 0; }
  AIE_INLINE unsigned count() const { return uint8(__builtin_reduce_add(lanes_ & 1)); }
  AIE_INLINE bool empty() const { return __builtin_reduce_or(lanes_) == 0; }
  AIE_INLINE bool full() const { return __builtin_reduce_and(lanes_) != 0; }
};

namespace host {

// An f32 comparison is emulated, by a subtraction in an accumulator and a test of the sign.
template <class T, unsigned N> AIE_INLINE void count_lanewise(unsigned moves) {
  const unsigned registers = steps(N * kBits<T>, 512);
  count(kSlotM, registers * (__is_same(T, float) ? moves + 3 : moves));
  count(kSlotV, __is_same(T, float) ? registers : 0);
}

} // namespace host

// Defines NAME for two vectors and for a scalar and a vector. The scalar must have the lanes' own type.
#define AIE_BINARY(NAME, KIND, MOVES, RESULT)                                                                \
  template <host::KIND T, unsigned N> AIE_INLINE auto NAME(const vector<T, N> &u, const vector<T, N> &v) {   \
    host::count_lanewise<T, N>(MOVES);                                                                       \
    const auto a = u.values(), b = v.values();                                                               \
    return RESULT;                                                                                           \
  }                                                                                                          \
  template <host::KIND T, unsigned N> AIE_INLINE auto NAME(T a, const vector<T, N> &v) {                     \
    return NAME(host::constant<T, N>(a), v);                                                                 \
  }

// The same, and for a vector and a scalar.
#define AIE_EITHER_WAY(NAME, KIND, MOVES, RESULT)                                                            \
  AIE_BINARY(NAME, KIND, MOVES, RESULT)                                                                      \
  template <host::KIND T, unsigned N> AIE_INLINE auto NAME(const vector<T, N> &v, T b) {                     \
    return NAME(v, host::constant<T, N>(b));                                                                 \
  }

AIE_BINARY(bit_and, Integer, 1, (vector<T, N>(a & b)))
AIE_BINARY(bit_or, Integer, 1, (vector<T, N>(a | b)))
AIE_BINARY(bit_xor, Integer, 5, (vector<T, N>(a ^ b)))
AIE_EITHER_WAY(add, Integer, 1, (vector<T, N>(a + b)))
AIE_EITHER_WAY(sub, Integer, 1, (vector<T, N>(a - b)))
// What the chip's min and max make of a NaN is not published. Its comparisons may put -0 below +0.
AIE_EITHER_WAY(min, Real, 1, (vector<T, N>::from_values(b < a ? b : a)))
AIE_EITHER_WAY(max, Real, 1, (vector<T, N>::from_values(a < b ? b : a)))
AIE_EITHER_WAY(lt, Real, 1, mask<N>{host::convert<int8>(a < b)})
AIE_EITHER_WAY(le, Real, 1, mask<N>{host::convert<int8>(a <= b)})
AIE_EITHER_WAY(gt, Real, 1, mask<N>{host::convert<int8>(a > b)})
AIE_EITHER_WAY(ge, Real, 1, mask<N>{host::convert<int8>(a >= b)})
AIE_EITHER_WAY(eq, Real, 2, mask<N>{host::convert<int8>(a == b)})
AIE_EITHER_WAY(neq, Real, 2, mask<N>{host::convert<int8>(a != b)})

#undef AIE_BINARY
#undef AIE_EITHER_WAY

template <host::Real T, unsigned N> AIE_INLINE vector<T, N> clamp(const vector<T, N> &v, T low, T high) {
  return min(max(v, low), high);
}

template <host::Integer T, unsigned N> AIE_INLINE vector<T, N> bit_not(const vector<T, N> &v) {
  host::count_moves(v.bits());
  return vector<T, N>(~v.lanes_);
}

// Shifts pass through an accumulator. What overflows would saturate on the chip, so `sim` refuses it.
template <host::OneOf<int16, uint16> T, unsigned N>
AIE_INLINE vector<T, N> upshift(const vector<T, N> &v, unsigned shift) {
  host::count_moves(v.bits());
  host::count(host::kSlotS, host::steps(N, 32));
  const auto shifted = v.lanes_ << T(shift);
#if IRON_SIM
  if (__builtin_reduce_or(shifted >> T(shift) != v.lanes_))
    host::core->fault(host::core, "overflow in upshift");
#endif
  return vector<T, N>(shifted);
}

template <host::OneOf<int16, uint16> T, unsigned N>
AIE_INLINE vector<T, N> downshift(const vector<T, N> &v, unsigned shift) {
  host::count_moves(v.bits());
  host::count(host::kSlotS, host::steps(N, 32));
  return vector<T, N>(v.lanes_ >> T(shift));
}

// The most negative integer stays as it is, here and in `neg`.
template <host::Real T, unsigned N> AIE_INLINE vector<T, N> abs(const vector<T, N> &v) {
  host::count_moves(v.bits());
  return vector<T, N>::from_values(v.values() <= 0 ? 0 - v.values() : v.values());
}

template <host::OneOf<int8, int16, int32, bfloat16, float> T, unsigned N>
AIE_INLINE vector<T, N> neg(const vector<T, N> &v) {
  host::count_moves(v.bits());
  return vector<T, N>::from_values(-v.values());
}

// Gives `b` where the mask is set.
template <host::Real T, unsigned N>
AIE_INLINE vector<T, N> select(const vector<T, N> &a, const vector<T, N> &b, const mask<N> &m) {
  host::count_moves(a.bits());
  using Lane = typename host::Element<T>::lane;
  vector<T, N> result(host::convert<Lane>(m.lanes_) != 0 ? b.lanes_ : a.lanes_);
  if constexpr (__is_same(T, bfloat16))
    result.floats_ = host::convert<int32>(m.lanes_) != 0 ? b.floats_ : a.floats_;
  return result;
}

template <host::Real T, unsigned N>
AIE_INLINE vector<T, N> select(const vector<T, N> &a, T b, const mask<N> &m) {
  return select(a, host::constant<T, N>(b), m);
}

template <host::Real T, unsigned N>
AIE_INLINE vector<T, N> select(T a, const vector<T, N> &b, const mask<N> &m) {
  return select(host::constant<T, N>(a), b, m);
}

} // namespace aie
