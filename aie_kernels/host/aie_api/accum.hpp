// aie::accum, and the calls that multiply into one.
#pragma once

#include "floats.hpp"
#include "vector.hpp"

struct acc32 {
  using lane = int32;
};
struct accfloat {
  using lane = float;
};

struct bfp16ebs8 {};

namespace aie {

template <class T, unsigned N> class block_vector;

template <class Tag, unsigned N> class accum {
  using lane = typename Tag::lane;
  static constexpr bool kFloat = __is_same(Tag, accfloat);

public:
  static constexpr unsigned size() { return N; }

  accum() = default;

  template <class T> AIE_INLINE explicit accum(const vector<T, N> &v, int shift = 0) {
    from_vector(v, shift);
  }

  // The chip multiplies it by the identity.
  template <class T> AIE_INLINE explicit accum(const block_vector<T, N> &tile) : lanes_(tile.floats()) {
    host::count(host::kSlotV, 1);
  }

  template <class T> AIE_INLINE void from_vector(const vector<T, N> &v, int shift = 0) {
    static_assert(kFloat ? host::OneOf<T, bfloat16, float> : host::Integer<T>);
    if (v.origin_ == host::Origin::loaded)
      host::count(host::kSlotA, host::steps(v.bits(), host::kMemoryBits));
    else if (v.origin_ == host::Origin::accumulator)
      host::refund(host::kSlotM, host::steps(v.bits(), 512));
    else if (v.origin_ != host::Origin::constant)
      host::count_moves(v.bits());
    if constexpr (__is_same(T, bfloat16))
      lanes_ = v.floats_;
    else if constexpr (kFloat)
      lanes_ = v.lanes_;
    else
      lanes_ = host::convert<int32>(v.lanes_) << shift;
  }

  // Shifts right, rounds and saturates, each by the core's mode.
  template <host::Real T> AIE_INLINE vector<T, N> to_vector(int shift = 0) const {
    static_assert(kFloat ? host::OneOf<T, bfloat16, float>
                         : host::OneOf<T, int8, uint8, int16, uint16, int32>);
    if constexpr (__is_same(T, float)) {
      host::count_moves(32 * N);
      return vector<T, N>(lanes_, host::Origin::accumulator);
    } else if constexpr (kFloat) {
      host::count(host::kSlotS, host::steps(16 * N, host::kMemoryBits));
      return vector<T, N>(host::narrow(lanes_), host::Origin::narrowed);
    } else {
      Lanes whole = lanes_ >> shift;
      if (shift > 0 && host::rounds_to_even()) {
        const int half = 1 << (shift - 1);
        const Lanes fraction = lanes_ & (2 * half - 1), odd = whole & 1;
        whole = (shift == 1 ? fraction + odd : fraction | odd) > half ? whole + 1 : whole;
      }
      if constexpr (__is_same(T, int32)) {
        host::count_moves(32 * N);
        return vector<T, N>(whole, host::Origin::accumulator);
      } else {
        host::count(host::kSlotS, host::steps(N, 32));
        return vector<T, N>(host::shorten<T>(whole), host::Origin::shifted);
      }
    }
  }

  template <class T>
    requires __is_same
  (T, bfp16ebs8) AIE_INLINE block_vector<T, N> to_vector() const {
    host::count(host::kSlotS, 1);
    return block_vector<T, N>(lanes_);
  }

  template <class Other> AIE_INLINE accum<Other, N> cast_to() const {
    return accum<Other, N>(host::reinterpret<typename Other::lane>(lanes_));
  }

  template <unsigned M> AIE_INLINE accum<Tag, M> extract(unsigned index) const {
    return accum<Tag, M>(host::part<M>(lanes_, index));
  }

  // The rest is for the host library, and is not part of aie_api.
  using Lanes = host::lanes<lane, N>;

  AIE_INLINE explicit accum(Lanes lanes) : lanes_(lanes) {}

  // The result of one arithmetic operation.
  AIE_INLINE static accum computed(Lanes lanes) {
    host::count(host::kSlotV, host::steps(N, !host::kAie2 ? 64 : kFloat ? 16 : 32));
    return accum(lanes);
  }

  Lanes lanes_;
};

template <class Tag, unsigned N>
  requires host::OneOf<Tag, acc32, accfloat>
AIE_INLINE accum<Tag, N> zeros() {
  return accum<Tag, N>(typename accum<Tag, N>::Lanes(0));
}

template <class Tag, unsigned N>
AIE_INLINE accum<Tag, N> add(const accum<Tag, N> &a, const accum<Tag, N> &b) {
  if constexpr (__is_same(Tag, accfloat))
    return a.computed(host::add_floats(a.lanes_, b.lanes_));
  else
    return a.computed(a.lanes_ + b.lanes_);
}

template <class Tag, unsigned N>
AIE_INLINE accum<Tag, N> sub(const accum<Tag, N> &a, const accum<Tag, N> &b) {
  return add(a, accum<Tag, N>(-b.lanes_));
}

template <class Tag, unsigned N> AIE_INLINE accum<Tag, N> neg(const accum<Tag, N> &a) {
  return a.computed(-a.lanes_);
}

template <class Tag, unsigned N>
AIE_INLINE accum<Tag, 2 * N> concat(const accum<Tag, N> &a, const accum<Tag, N> &b) {
  return accum<Tag, 2 * N>(host::join(a.lanes_, b.lanes_));
}

// Floats are added in an accumulator, whatever holds them.
#define AIE_FLOAT_SUM(NAME)                                                                                  \
  template <host::OneOf<bfloat16, float> T, unsigned N>                                                      \
  AIE_INLINE accum<accfloat, N> NAME(const accum<accfloat, N> &a, const vector<T, N> &b) {                   \
    return NAME(a, accum<accfloat, N>(b));                                                                   \
  }                                                                                                          \
  template <host::OneOf<bfloat16, float> T, unsigned N>                                                      \
  AIE_INLINE vector<T, N> NAME(const vector<T, N> &a, const vector<T, N> &b) {                               \
    return NAME(accum<accfloat, N>(a), b).template to_vector<T>();                                           \
  }                                                                                                          \
  template <host::OneOf<bfloat16, float> T, unsigned N>                                                      \
  AIE_INLINE vector<T, N> NAME(const vector<T, N> &a, T b) {                                                 \
    return NAME(a, host::constant<T, N>(b));                                                                 \
  }

AIE_FLOAT_SUM(add)
AIE_FLOAT_SUM(sub)

#undef AIE_FLOAT_SUM

template <unsigned N>
AIE_INLINE accum<accfloat, N> mul(const vector<bfloat16, N> &a, const vector<bfloat16, N> &b) {
  return accum<accfloat, N>::computed(host::multiply(a.floats_, b.floats_));
}

template <unsigned N> AIE_INLINE accum<acc32, N> mul(const vector<int16, N> &a, const vector<int16, N> &b) {
  return accum<acc32, N>::computed(host::convert<int32>(a.lanes_) * host::convert<int32>(b.lanes_));
}

template <unsigned N>
AIE_INLINE accum<accfloat, N> mac(const accum<accfloat, N> &sum, const vector<bfloat16, N> &a,
                                  const vector<bfloat16, N> &b) {
  return sum.computed(host::multiply_add(sum.lanes_, a.floats_, b.floats_));
}

template <unsigned N>
AIE_INLINE accum<accfloat, N> msc(const accum<accfloat, N> &sum, const vector<bfloat16, N> &a,
                                  const vector<bfloat16, N> &b) {
  return sum.computed(host::multiply_add(sum.lanes_, -a.floats_, b.floats_));
}

template <host::OneOf<bfloat16, int16> T, unsigned N> AIE_INLINE auto mul(const vector<T, N> &a, T b) {
  return mul(a, host::constant<T, N>(b));
}

template <host::OneOf<bfloat16> T, unsigned N>
AIE_INLINE accum<accfloat, N> mac(const accum<accfloat, N> &sum, const vector<T, N> &a, T b) {
  return mac(sum, a, host::constant<T, N>(b));
}

template <host::OneOf<int16> T, unsigned N>
AIE_INLINE accum<acc32, N> mac(const accum<acc32, N> &sum, const vector<T, N> &a, T b) {
  return sum.computed(sum.lanes_ + host::convert<int32>(a.lanes_) * int32(b));
}

template <host::OneOf<bfloat16, int16> T, unsigned N> AIE_INLINE auto mul_square(const vector<T, N> &v) {
  return mul(v, v);
}

template <unsigned N>
AIE_INLINE accum<accfloat, N> mac_square(const accum<accfloat, N> &sum, const vector<bfloat16, N> &v) {
  return mac(sum, v, v);
}

// The chip adds a magic exponent and subtracts it again; for int32 it does so for each half, and adds the
// two.
template <host::OneOf<float, bfloat16> R = float, host::Integer T, unsigned N>
AIE_INLINE vector<R, N> to_float(const vector<T, N> &v) {
  constexpr unsigned kVectors = host::steps(N, 32);
  constexpr bool kHalves = sizeof(T) == 4;
  host::count(host::kSlotM, kVectors * (kHalves ? 4 : 1));
  host::count(host::kSlotV, kVectors * (kHalves ? (host::kAie2 ? 8 : 5) : (host::kAie2 ? 3 : 2)));
  auto floats = host::to_floats(v.lanes_);
  if constexpr (kHalves && host::kSim)
    floats =
        host::add_floats(host::convert<float>(v.lanes_ & 0xffff), host::convert<float>(v.lanes_ & ~0xffff));
  auto result = accum<accfloat, N>(floats).template to_vector<R>();
  if constexpr (__is_same(R, bfloat16) && sizeof(T) == 1) { // bf16 holds every byte
#if !defined(__AVX512BF16__)                                // which has narrowed them faster
    result.lanes_ = host::convert<uint16>(host::reinterpret<uint32>(floats) >> 16);
#endif
    result.floats_ = floats;
  }
  return result;
}

} // namespace aie
