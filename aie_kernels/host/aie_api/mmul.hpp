// aie::mmul: C (M x 8) += A (M x 8) * B (8 x 8), all row-major.
#pragma once

#include "accum.hpp"
#include "registers.hpp"

namespace aie {

namespace host {

// By the type of B.
template <class T, unsigned M> struct Product;

template <class T, unsigned N> AIE_INLINE auto join_sums(const ByteSums<T> *sums) {
  if constexpr (N == 1)
    return sums->get();
  else
    return join(join_sums<T, N / 2>(sums), join_sums<T, N / 2>(sums + N / 2));
}

// Each register holds a block of C. A square one needs the fewest operands, and a row the fewest shuffles.
template <OneOf<int8, uint8> T, unsigned M>
  requires(M == 4 || M == 8)
struct Product<T, M> {
  using Accum = accum<acc32, 8 * M>;
  static constexpr unsigned kColumns = kDotLanes == 16 ? 4 : 8, kRows = kDotLanes / kColumns;
  static constexpr unsigned kDown = M / kRows, kAcross = 8 / kColumns;

  ByteSums<T> c[kDown * kAcross];

  AIE_INLINE void set(typename Accum::Lanes sums) {
    for_each<kDown * kAcross>(AIE_EACH(B) {
      c[B].set(permute<kDotLanes, [](unsigned i) {
        return (B / kAcross * kRows + i / kColumns) * 8 + B % kAcross * kColumns + i % kColumns;
      }>(sums, sums));
    });
  }

  // Block J of B's columns, with rows 4Q to 4Q + 3 side by side, once for each row of the block.
  template <unsigned Q, unsigned J> AIE_INLINE static DotInts columns(lanes<uint8, 64> b) {
    if constexpr (kDotLanes == 16) {
      return reinterpret<int32>(
          permute<64, [](unsigned i) { return 32 * Q + i % 4 * 8 + 4 * J + i / 4 % 4; }>(b, b));
    } else { // bytes cannot cross the halves of a register
      const auto rows = reinterpret<int32>(opaque(part<32>(b, Q)));
      const auto halves =
          reinterpret<uint8>(opaque(permute<8, [](unsigned i) { return i % 4 * 2 + i / 4; }>(rows, rows)));
      return reinterpret<int32>(
          permute<32, [](unsigned i) { return i / 16 * 16 + i % 4 * 4 + i / 4 % 4; }>(halves, halves));
    }
  }

  AIE_INLINE void mac(const vector<int8, 8 * M> &a, const vector<T, 64> &b) {
    count(kSlotV, steps(M, kAie2 ? 4 : 8));
    const auto bytes = ByteSums<T>::prepared(b.lanes_);
    const auto words = reinterpret<int32>(a.lanes_);
    const unsigned largest = known_largest(bytes);
    for_each<2>(AIE_EACH(Q) {
      for_each<kAcross>(AIE_EACH(J) {
        const DotInts right = columns<Q, J>(bytes);
        for_each<kDown>(AIE_EACH(I) {
          const DotInts left =
              permute<kDotLanes, [](unsigned i) { return (I * kRows + i / kColumns) * 2 + Q; }>(words, words);
          c[I * kAcross + J].add(left, right, largest);
        });
      });
    });
  }

  AIE_INLINE auto get() const {
    const auto blocks = join_sums<T, kDown * kAcross>(c);
    return permute<8 * M, [](unsigned i) {
      return (i / 8 / kRows * kAcross + i % 8 / kColumns) * kDotLanes + i / 8 % kRows * kColumns +
             i % kColumns;
    }>(blocks, blocks);
  }
};

// A GEMV uses one row of two. Each has registers to itself, with two partial sums a column, so the other
// costs nothing. B is wanted transposed, which undoes the kernel's own transposition.
template <OneOf<int8, uint8> T> struct Product<T, 2> {
  using Accum = accum<acc32, 16>;
  using Sums = Accum::Lanes;
  static constexpr unsigned kRegisters = 16 / kDotLanes;

  ByteSums<T> rows[2][kRegisters];

  AIE_INLINE void set(Sums c) {
    for_each<2>(AIE_EACH(I) {
      const Sums row = permute<16, [](unsigned i) { return i % 2 ? 16 : 8 * I + i / 2; }>(c, Sums(0));
      for_each<kRegisters>(AIE_EACH(J) { rows[I][J].set(part<kDotLanes>(row, J)); });
    });
  }

  AIE_INLINE void mac(const vector<int8, 16> &a, const vector<T, 64> &b) {
    count(kSlotV, 1);
    const auto columns =
        ByteSums<T>::prepared(permute<64, [](unsigned i) { return i % 8 * 8 + i / 8; }>(b.lanes_, b.lanes_));
    const unsigned largest = known_largest(columns);
    for_each<2>(AIE_EACH(I) {
      const DotInts row =
          reinterpret<int32>(lanes<int64_t, kDotLanes / 2>(reinterpret<int64_t>(a.lanes_)[I]));
      for_each<kRegisters>(
          AIE_EACH(J) { rows[I][J].add(row, part<kDotLanes>(reinterpret<int32>(columns), J), largest); });
    });
  }

  AIE_INLINE auto get() const {
    const auto total = [&](unsigned i) __attribute__((always_inline)) {
      const Sums v = join_sums<T, kRegisters>(rows[i]);
      constexpr auto kEven = [](unsigned i) { return 2 * i; };
      if constexpr (kRegisters == 1) { // the shuffle then merges with the kernel's, which joins products
        const Sums pairs = opaque(v + opaque(reinterpret<int32>(reinterpret<uint64_t>(v) >> 32)));
        return permute<8, kEven>(pairs, pairs);
      } else {
        return permute<8, kEven>(v, v) + permute<8, [](unsigned i) { return 2 * i + 1; }>(v, v);
      }
    };
    return join(total(0), total(1));
  }
};

template <unsigned M> struct Product<bfloat16, M> {
  static_assert(M == 4, "bf16 mmul is 4x8x8");
  using Accum = accum<accfloat, 8 * M>;

  Registers<DotFloats, M> c;

  AIE_INLINE void set(typename Accum::Lanes sums) { c.set(sums); }

  AIE_INLINE void mac(const vector<bfloat16, 8 * M> &a, const vector<bfloat16, 64> &b) {
#if IRON_SIM || IRON_SIZING
    // AIE2 has a 4x8x4 unit. AIE2P has none that is exact, and uses eight 32-lane macs. For those it spreads
    // out each operand, which the compiler does once for all the products that share it.
    count(kSlotV, kAie2 ? 2 : 8);
    count(kSlotM, kAie2 ? 1 : (a.is_spread_ ? 0 : 17) + (b.is_spread_ ? 0 : 8));
    a.is_spread_ = b.is_spread_ = true;
#endif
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
  static_assert(K == 8 && N == 8, "the host offers Mx8x8 only");
  static_assert(__is_same(A, B) != __is_same(B, uint8) && !__is_same(A, uint8), "only B may be unsigned");
  host::Product<B, M> product;

public:
  using accum_type = typename host::Product<B, M>::Accum;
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
