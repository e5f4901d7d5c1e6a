// aie::mmul: C (M x 8) += A (M x 8) * B (8 x 8), all row-major.
#pragma once

#include "accum.hpp"
#include "registers.hpp"

namespace aie {

namespace host {

template <class T, unsigned M> struct Product;

template <unsigned M> struct Product<int8, M> {
  static_assert(M == 4 || M == 8, "int8 mmul is 2x8x8, 4x8x8 or 8x8x8");
  using Accum = accum<acc32, 8 * M>;

  Registers<DotInts, M> c;

  AIE_INLINE void set(typename Accum::Lanes sums) { c.set(sums); }

  AIE_INLINE void mac(const vector<int8, 8 * M> &a, const vector<int8, 64> &b) {
    count(kSlotV, steps(M, kAie2 ? 4 : 8));
    if constexpr (kInt8Depth == 4) {
      // The instruction wants B unsigned, so we add 128 to it, and take 128 times A's row sums off again.
      // Products that share their A share those sums.
      Registers<DotInts, M> excess{};
      excess.template add_product<4>(a.lanes_, lanes<uint8, 64>(0x80));
      c.template add_product<4>(a.lanes_, b.lanes_ ^ int8(0x80));
      c.subtract(excess);
    } else {
      c.template add_product<2>(a.lanes_, b.lanes_);
    }
  }

  AIE_INLINE auto get() const { return c.get(); }
};

// A GEMV uses one row of two. Each has registers to itself, with two partial sums a column, so the other
// costs nothing. B is wanted transposed, which undoes the kernel's own transposition.
template <> struct Product<int8, 2> {
  using Accum = accum<acc32, 16>;
  using Sums = Accum::Lanes;

  Sums rows[2], excess[2] = {};

  AIE_INLINE void set(Sums c) {
    for_each<2>(AIE_EACH(I) {
      rows[I] = permute<16, [](unsigned i) { return i % 2 ? 16 : 8 * I + i / 2; }>(c, Sums(0));
    });
  }

  AIE_INLINE void mac(const vector<int8, 16> &a, const vector<int8, 64> &b) {
    count(kSlotV, 1);
    const auto columns =
        to_unsigned(permute<64, [](unsigned i) { return i % 8 * 8 + i / 8; }>(b.lanes_, b.lanes_));
    for_each<2>(AIE_EACH(I) {
      const Sums row = reinterpret<int32>(lanes<int64_t, 8>(reinterpret<int64_t>(a.lanes_)[I]));
      rows[I] = dot_bytes(rows[I], row, reinterpret<int32>(columns));
      excess[I] = dot_bytes(excess[I], row, reinterpret<int32>(lanes<uint8, 64>(0x80)));
    });
  }

  AIE_INLINE auto get() const {
    const Sums first = rows[0] - excess[0], second = rows[1] - excess[1];
    const auto pairs = [](Sums v) __attribute__((always_inline)) {
      return permute<8, [](unsigned i) { return 2 * i; }>(v, v) +
             permute<8, [](unsigned i) { return 2 * i + 1; }>(v, v);
    };
    return join(pairs(first), pairs(second));
  }
};

template <unsigned M> struct Product<bfloat16, M> {
  static_assert(M == 4, "bf16 mmul is 4x8x8");
  using Accum = accum<accfloat, 8 * M>;

  Registers<DotFloats, M> c;

  AIE_INLINE void set(typename Accum::Lanes sums) { c.set(sums); }

  AIE_INLINE void mac(const vector<bfloat16, 8 * M> &a, const vector<bfloat16, 64> &b) {
    // AIE2 has a 4x8x4 unit. AIE2P has none that is exact, and uses shuffles and eight 32-lane macs.
    count(kSlotV, kAie2 ? 2 : 8);
    count(kSlotM, kAie2 ? 1 : 8);
#if IRON_SIM
    typename Accum::Lanes left[8], right[8], sum = c.get();
    for_each<8>(AIE_EACH(K) {
      left[K] = permute<8 * M, [](unsigned i) { return i / 8 * 8 + K; }>(a.floats_, a.floats_);
      right[K] = permute<8 * M, [](unsigned i) { return K * 8 + i % 8; }>(b.floats_, b.floats_);
    });
    constexpr unsigned kAtOnce = kAie2 ? 8 : 1;
    for (unsigned k = 0; k < 8; k += kAtOnce)
      sum = multiply_add(sum, left + k, right + k, kAtOnce);
    c.set(sum);
#else
    c.template add_product<kBf16Depth>(a.lanes_, b.lanes_);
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

  AIE_INLINE mmul() { product.set(typename accum_type::Lanes(0)); }
  AIE_INLINE mmul(const accum_type &c) { product.set(c.lanes_); }
  template <class T> AIE_INLINE mmul(const vector<T, size_C> &c) : mmul(accum_type(c)) {}

  AIE_INLINE void mac(const vector<A, size_A> &a, const vector<B, size_B> &b) { product.mac(a, b); }
  AIE_INLINE accum_type to_accum() const { return accum_type(product.get()); }
  template <class T> AIE_INLINE vector<T, size_C> to_vector(int shift = 0) const {
    return to_accum().template to_vector<T>(shift);
  }
};

} // namespace aie
