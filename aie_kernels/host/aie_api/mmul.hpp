// aie::mmul: C (M x 8) += A (M x 8) * B (8 x 8), all row-major.
#pragma once

#include "accum.hpp"

namespace aie {

namespace host {

template <unsigned N, class F> AIE_INLINE void for_each(F f) {
  [&]<unsigned... Is>(Indices<unsigned, Is...>) __attribute__((always_inline)) {
    (f.template operator()<Is>(), ...);
  }(__make_integer_seq<Indices, unsigned, N>{});
}

#define AIE_EACH(NAME) [&]<unsigned NAME>() __attribute__((always_inline))

// The widest dot-product instructions that the host has.
constexpr unsigned kDotLanes = kRegisterBytes / 4;
using DotInts = lanes<int32, kDotLanes>;
using DotFloats = lanes<float, kDotLanes>;

#if defined(__AVX512VNNI__)
constexpr unsigned kInt8Depth = 4;
// Four products a lane, of signed a and unsigned b.
AIE_INLINE DotInts dot(DotInts sum, DotInts a, DotInts b) {
  asm("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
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

// Lanes of int8 or of bf16 bits, as wide as `dot` takes them.
template <unsigned Depth, class V> AIE_INLINE auto operand(V v) {
  if constexpr (sizeof v[0] * Depth == 4)
    return reinterpret<int32>(v);
  else if constexpr (sizeof v[0] == 1)
    return reinterpret<int32>(convert<int16>(v));
  else
    return convert<int32>(v) << 16;
}

// C as host registers, each a block of rows and columns. Squarer blocks need fewer operands at a time.
template <class Register, unsigned M> struct Registers {
  static constexpr unsigned kRows = kDotLanes == 8 ? 1 : M < 4 ? M : 4, kColumns = kDotLanes / kRows;
  static constexpr unsigned kDown = M / kRows, kAcross = 8 / kColumns;

  Register blocks[kDown][kAcross];

  template <class V> AIE_INLINE void set(V c) {
    for_each<kDown>(AIE_EACH(I) {
      for_each<kAcross>(AIE_EACH(J) {
        blocks[I][J] = permute<kDotLanes, [](unsigned i) {
          return (I * kRows + i / kColumns) * 8 + J * kColumns + i % kColumns;
        }>(c, c);
      });
    });
  }

  template <unsigned First = 0, unsigned Count = kDown> AIE_INLINE auto get() const {
    if constexpr (Count > 1)
      return join(get<First, Count / 2>(), get<First + Count / 2, Count / 2>());
    else
      return permute<8 * kRows, [](unsigned i) {
        return i % 8 / kColumns * kDotLanes + i / 8 * kColumns + i % kColumns;
      }>(blocks[First][0], blocks[First][kAcross - 1]);
  }

  AIE_INLINE void subtract(const Registers &other) {
    for_each<kDown>(AIE_EACH(I) { for_each<kAcross>(AIE_EACH(J) { blocks[I][J] -= other.blocks[I][J]; }); });
  }

  // Block J of B's columns, with Depth rows from row K * Depth side by side, once for each row of the block.
  template <unsigned Depth, unsigned K, unsigned J, class B> AIE_INLINE static auto columns(B b) {
    constexpr unsigned N = kDotLanes * Depth;
    // With the rows taken out first, every K needs the same shuffle, which leaves the registers to C.
    // Bytes are best left to merge with the kernel's own shuffles.
    const auto rows = sizeof b[0] == 1 ? part<8 * Depth>(b, K) : opaque(part<8 * Depth>(b, K));
    return permute<N, [](unsigned i) { return i % Depth * 8 + J * kColumns + i / Depth % kColumns; }>(rows,
                                                                                                      rows);
  }

  // One instruction takes Depth values of K.
  template <unsigned Depth, class A, class B> AIE_INLINE void add_product(A a, B b) {
    const auto words = operand<Depth>(a);
    if constexpr (kRows == 1 && M > 2)
      add_in_memory<Depth>(words, b);
    else
      add<Depth>(words, b);
  }

  // With 16 registers, a kernel's several accumulators do not fit. As a call, C is loaded and stored once,
  // and A is broadcast from memory, which takes no shuffle.
  template <unsigned Depth, class A, class B>
  __attribute__((noinline)) void add_in_memory(const A &__restrict words, const B &__restrict b) {
    Registers sums = *this;
    sums.template add<Depth>(words, b);
    *this = sums;
  }

  template <unsigned Depth, class A, class B> AIE_INLINE void add(const A &words, const B &b) {
    constexpr unsigned kSteps = 8 / Depth;
    for_each<kSteps>(AIE_EACH(K) {
      for_each<kAcross>(AIE_EACH(J) {
        const DotInts right = operand<Depth>(columns<Depth, K, J>(b));
        for_each<kDown>(AIE_EACH(I) {
          DotInts left;
          if constexpr (kRows == 1)
            left = reinterpret_cast<const int32 *>(&words)[I * kSteps + K];
          else
            left = permute<kDotLanes, [](unsigned i) { return (I * kRows + i / kColumns) * kSteps + K; }>(
                words, words);
          blocks[I][J] = dot(blocks[I][J], left, right);
        });
      });
    });
  }
};

template <class T, unsigned M> struct Product;

template <unsigned M> struct Product<int8, M> {
  static_assert(M == 2 || M == 4 || M == 8, "int8 mmul is 2x8x8, 4x8x8 or 8x8x8");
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

#if defined(__AVX512VNNI__)
// A GEMV uses one row of two. Each has a register to itself, with two partial sums a column, so the other
// costs nothing. B is wanted transposed, which undoes the kernel's own transposition.
template <> struct Product<int8, 2> {
  using Accum = accum<acc32, 16>;

  DotInts rows[2], excess[2] = {};

  AIE_INLINE void set(DotInts c) {
    for_each<2>(AIE_EACH(I) {
      rows[I] = permute<16, [](unsigned i) { return i % 2 ? 16 : 8 * I + i / 2; }>(c, DotInts(0));
    });
  }

  AIE_INLINE void mac(const vector<int8, 16> &a, const vector<int8, 64> &b) {
    count(kSlotV, 1);
    const auto columns =
        to_unsigned(permute<64, [](unsigned i) { return i % 8 * 8 + i / 8; }>(b.lanes_, b.lanes_));
    for_each<2>(AIE_EACH(I) {
      const DotInts row = reinterpret<int32>(lanes<int64_t, 8>(reinterpret<int64_t>(a.lanes_)[I]));
      rows[I] = dot(rows[I], row, reinterpret<int32>(columns));
      excess[I] = dot(excess[I], row, reinterpret<int32>(lanes<uint8, 64>(0x80)));
    });
  }

  AIE_INLINE auto get() const {
    const DotInts first = rows[0] - excess[0], second = rows[1] - excess[1];
    const auto pairs = [](DotInts v) __attribute__((always_inline)) {
      return permute<8, [](unsigned i) { return 2 * i; }>(v, v) +
             permute<8, [](unsigned i) { return 2 * i + 1; }>(v, v);
    };
    return join(pairs(first), pairs(second));
  }
};
#endif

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
