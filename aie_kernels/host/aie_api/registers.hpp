// An Mx8 matrix of f32 sums in host registers, and adding a bf16 product to it.
#pragma once

#include "dot.hpp"

namespace aie::host {

template <unsigned N, class F> AIE_INLINE void for_each(F f) {
  [&]<unsigned... Is>(Indices<unsigned, Is...>) __attribute__((always_inline)) {
    (f.template operator()<Is>(), ...);
  }(__make_integer_seq<Indices, unsigned, N>{});
}

#define AIE_EACH(NAME) [&]<unsigned NAME>() __attribute__((always_inline))

// Lanes of bf16 bits, as wide as `dot` takes them.
template <unsigned Depth, class V> AIE_INLINE auto operand(V v) {
  if constexpr (sizeof v[0] * Depth == 4)
    return reinterpret<int32>(v);
  else
    return convert<int32>(v) << 16;
}

// C as host registers, each a block of rows and columns. Squarer blocks need fewer operands at a time.
template <class Register, unsigned M> struct Registers {
  static constexpr unsigned kColumns = 4, kRows = kDotLanes / kColumns;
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

#if defined(__AVX2__) && !defined(__AVX512BW__)
  // A kernel's several accumulators do not fit 16 registers. Left to itself the compiler spills around every
  // instruction, so C is kept in memory between products. Every shuffle stays within half a register.
  template <unsigned Depth, class A, class B> AIE_INLINE void add_product(A a, B b) {
    static_assert(Depth == 1);
    asm volatile("" : "+m"(blocks));
    Registers sums = *this;
    for_each<8>(AIE_EACH(K) {
      // Volatile, or two products that share their B would spill all of it.
      decltype(part<16>(b, 0)) twice;
      asm volatile("vbroadcasti128 %1, %0"
                   : "=x"(twice)
                   : "m"(reinterpret_cast<const lanes<int32, 4> *>(&b)[K]));
      for_each<kAcross>(AIE_EACH(J) {
        // Each value goes to the top half of a lane, which widens it.
        const DotInts right = reinterpret<int32>(
            permute<16, [](unsigned i) { return i % 2 ? i / 8 * 8 + J * kColumns + i % 8 / 2 : 16; }>(
                twice, decltype(twice)(0)));
        for_each<kDown>(
            AIE_EACH(I) { sums.blocks[I][J] = dot(sums.blocks[I][J], two_rows<K, I>(a), right); });
      });
    });
    *this = sums;
    asm volatile("" : "+m"(blocks));
  }

  // Block I of A's rows, each spread over half a register, at step K.
  template <unsigned K, unsigned I, class A> AIE_INLINE static DotInts two_rows(A a) {
    const auto bits = opaque(part<16>(a, I));
    return reinterpret<int32>(
        permute<16, [](unsigned i) { return i % 2 ? i / 8 * 8 + K : 16; }>(bits, decltype(bits)(0)));
  }
#else
  // Block J of B's columns, with Depth rows from row K * Depth side by side, once for each row of the block.
  template <unsigned Depth, unsigned K, unsigned J, class B> AIE_INLINE static auto columns(B b) {
    constexpr unsigned N = kDotLanes * Depth;
    // With the rows taken out first, every K needs the same shuffle, which leaves the registers to C.
    const auto rows = opaque(part<8 * Depth>(b, K));
    return permute<N, [](unsigned i) { return i % Depth * 8 + J * kColumns + i / Depth % kColumns; }>(rows,
                                                                                                      rows);
  }

  // One instruction takes Depth values of K.
  template <unsigned Depth, class A, class B> AIE_INLINE void add_product(A a, B b) {
    constexpr unsigned kSteps = 8 / Depth;
    const auto words = operand<Depth>(a);
    for_each<kSteps>(AIE_EACH(K) {
      for_each<kAcross>(AIE_EACH(J) {
        const DotInts right = operand<Depth>(columns<Depth, K, J>(b));
        for_each<kDown>(AIE_EACH(I) {
          const DotInts left =
              permute<kDotLanes, [](unsigned i) { return (I * kRows + i / kColumns) * kSteps + K; }>(words,
                                                                                                     words);
          blocks[I][J] = dot(blocks[I][J], left, right);
        });
      });
    });
  }
#endif
};

} // namespace aie::host
