// aie::mmul: C (M x 8) += A (M x 8) * B (8 x 8), all row-major.
#pragma once

#include "accum.hpp"

namespace aie {

namespace host {

// A's columns spread over rows of 8 lanes: lane i gets unit `Unit` of row i / 8, a row having `Units` of
// them.
template <unsigned Rows, unsigned Units, unsigned Unit, class V> AIE_INLINE auto column(V a) {
  return permute<8 * Rows, [](unsigned i) { return i / 8 * Units + Unit; }>(a, a);
}

// Rows `Depth * Unit` onwards of B, with `Depth` values of each column side by side, once for each of C's
// rows.
template <unsigned Rows, unsigned Depth, unsigned Unit, class V> AIE_INLINE auto rows(V b) {
  return permute<8 * Rows * Depth, [](unsigned i) { return (Unit * Depth + i % Depth) * 8 + i / Depth % 8; }>(
      b, b);
}

template <unsigned N, class F> AIE_INLINE void for_each(F f) {
  [&]<unsigned... Is>(Indices<unsigned, Is...>) __attribute__((always_inline)) {
    (f.template operator()<Is>(), ...);
  }(__make_integer_seq<Indices, unsigned, N>{});
}

#define AIE_EACH(NAME) [&]<unsigned NAME>() __attribute__((always_inline))

// The widest dot-product instructions that the host has. Each register holds kDotRows rows of C.
#if defined(__AVX512BW__)
constexpr unsigned kDotRows = 2;
#else
constexpr unsigned kDotRows = 1;
#endif
using DotInts = lanes<int32, 8 * kDotRows>;
using DotFloats = lanes<float, 8 * kDotRows>;

#if defined(__AVX512VNNI__)
constexpr unsigned kInt8Depth = 4;
// Four products a lane, of unsigned a and signed b.
AIE_INLINE DotInts dot(DotInts sum, DotInts a, DotInts b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
constexpr unsigned kInt8Depth = 2;
// Two products a lane, of int16 values.
AIE_INLINE DotInts dot(DotInts sum, DotInts a, DotInts b) {
#if defined(__AVX2__)
  DotInts products;
  asm("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return sum + products;
#else
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}
#endif

#if defined(__AVX512BF16__)
constexpr unsigned kBf16Depth = 2;
AIE_INLINE DotFloats dot(DotFloats sum, DotInts a, DotInts b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
constexpr unsigned kBf16Depth = 1;
AIE_INLINE DotFloats dot(DotFloats sum, DotInts a, DotInts b) {
  return multiply_add(sum, reinterpret<float>(a), reinterpret<float>(b));
}
#endif

// C as host registers. `a` and `b` have lanes of 32 / Depth bits.
template <class Register, unsigned M> struct Registers {
  static constexpr unsigned kCount = M / kDotRows;
  Register parts[kCount];

  template <class V> AIE_INLINE void set(V c) {
    for_each<kCount>(AIE_EACH(I) { parts[I] = part<8 * kDotRows>(c, I); });
  }

  template <unsigned First = 0, unsigned Count = kCount> AIE_INLINE auto get() const {
    if constexpr (Count == 1)
      return parts[First];
    else
      return join(get<First, Count / 2>(), get<First + Count / 2, Count / 2>());
  }

  template <unsigned Depth, class A, class B> AIE_INLINE void add_product(A a, B b) {
    constexpr unsigned kUnits = 8 / Depth;
    for_each<kUnits>(AIE_EACH(Unit) {
      const DotInts right = reinterpret<int32>(rows<kDotRows, Depth, Unit>(b));
      for_each<kCount>(AIE_EACH(I) {
        const auto left = part<kDotRows * kUnits>(reinterpret<int32>(a), I);
        parts[I] = dot(parts[I], column<kDotRows, kUnits, Unit>(left), right);
      });
    });
  }
};

template <class T, unsigned M> struct Product;

template <unsigned M> struct Product<int8, M> {
  static_assert(M == 2 || M == 4 || M == 8, "int8 mmul is 2x8x8, 4x8x8 or 8x8x8");
  using Accum = accum<acc32, 8 * M>;
  static constexpr bool kBiased = kInt8Depth == 4;

  Registers<DotInts, M> c;
  // The instruction wants A unsigned, so we add 128 to it, and keep 128 times B's column sums to take off
  // again.
  Registers<DotInts, kDotRows> excess{};

  AIE_INLINE void mac(const vector<int8, 8 * M> &a, const vector<int8, 64> &b) {
    count(kSlotV, steps(M, kAie2 ? 4 : 8));
    if constexpr (kBiased) {
      c.template add_product<4>(a.lanes_ ^ int8(0x80), b.lanes_);
      excess.template add_product<4>(lanes<uint8, 8 * kDotRows>(0x80), b.lanes_);
    } else {
      c.template add_product<2>(convert<int16>(a.lanes_), convert<int16>(b.lanes_));
    }
  }

  AIE_INLINE auto get() const {
    return c.get() -
           permute<8 * M, [](unsigned i) { return i % (8 * kDotRows); }>(excess.get(), excess.get());
  }
};

template <unsigned M> struct Product<bfloat16, M> {
  static_assert(M == 4, "bf16 mmul is 4x8x8");
  using Accum = accum<accfloat, 8 * M>;

  Registers<DotFloats, M> c;

  AIE_INLINE void mac(const vector<bfloat16, 8 * M> &a, const vector<bfloat16, 64> &b) {
    // AIE2 has a 4x8x4 unit. AIE2P has none that is exact, and uses shuffles and eight 32-lane macs.
    count(kSlotV, kAie2 ? 2 : 8);
    count(kSlotM, kAie2 ? 1 : 8);
#if IRON_SIM
    typename Accum::Lanes left[8], right[8], sum = c.get();
    for_each<8>(AIE_EACH(K) {
      left[K] = column<M, 8, K>(a.floats_);
      right[K] = rows<M, 1, K>(b.floats_);
    });
    constexpr unsigned kAtOnce = kAie2 ? 8 : 1;
    for (unsigned k = 0; k < 8; k += kAtOnce)
      sum = multiply_add(sum, left + k, right + k, kAtOnce);
    c.set(sum);
#else
    if constexpr (kBf16Depth == 2)
      c.template add_product<2>(a.lanes_, b.lanes_);
    else
      c.template add_product<1>(a.floats_, b.floats_);
#endif
  }

  AIE_INLINE auto get() const { return c.get(); }
};

#undef AIE_EACH

} // namespace host

template <unsigned M, unsigned K, unsigned N, class A, class B = A> class mmul {
  static_assert(K == 8 && N == 8 && __is_same(A, B), "the host offers Mx8x8 only, on one type");
  host::Product<A, M> product;

public:
  using accum_type = typename host::Product<A, M>::Accum;
  static constexpr unsigned size_A = M * K, size_B = K * N, size_C = M * N;

  AIE_INLINE mmul() { product.c.set(typename accum_type::Lanes(0)); }
  AIE_INLINE mmul(const accum_type &c) { product.c.set(c.lanes_); }
  template <class T> AIE_INLINE mmul(const vector<T, size_C> &c) : mmul(accum_type(c)) {}

  AIE_INLINE void mac(const vector<A, size_A> &a, const vector<B, size_B> &b) { product.mac(a, b); }
  AIE_INLINE accum_type to_accum() const { return accum_type(product.get()); }
  template <class T> AIE_INLINE vector<T, size_C> to_vector(int shift = 0) const {
    return to_accum().template to_vector<T>(shift);
  }
};

} // namespace aie
