// The widest dot-product instructions that the host has.
#pragma once

#include "floats.hpp"

namespace aie::host {

constexpr unsigned kDotLanes = kRegisterBytes / 4;
using DotInts = lanes<int32, kDotLanes>;
using DotFloats = lanes<float, kDotLanes>;

#if defined(__AVX512VNNI__)
// Four products a lane, of signed a and unsigned b. It is volatile so that sums which take turns stay so.
AIE_INLINE DotInts dot(DotInts sum, DotInts a, DotInts b) {
  asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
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

// Sums of four products a lane, of signed bytes a and the bytes b of type T.
template <class T> class ByteSums {
  DotInts wide = 0;

  // The even and the odd bytes, as int16.
  template <class U> AIE_INLINE static DotInts even(DotInts v) {
    return reinterpret<int32>(reinterpret<typename Element<U>::wider>(v) << 8 >> 8);
  }
  template <class U> AIE_INLINE static DotInts odd(DotInts v) {
    return reinterpret<int32>(reinterpret<typename Element<U>::wider>(v) >> 8);
  }

#if defined(__AVX512VNNI__)
  DotInts excess = 0;

public:
  AIE_INLINE void add(DotInts a, DotInts b, unsigned) {
    wide = dot(wide, a, b);
    // The instruction wants b unsigned, so `prepared` has added 128. Products that share their a share this.
    if constexpr (kSigned<T>)
      excess = dot(excess, a, DotInts(0x80808080));
  }
  AIE_INLINE static lanes<uint8, 64> prepared(lanes<T, 64> b) {
    return reinterpret<uint8>(b) ^ uint8(kSigned<T> ? 0x80 : 0);
  }
  AIE_INLINE DotInts get() const { return wide - excess; }
#else
  // Products with a small unsigned b are twice as fast in int16, for as long as that has room.
  lanes<int16, 2 * kDotLanes> narrow = 0;
  unsigned used = 0; // the sum of the bounds on b: a lane gets two products, and a is at least -128

public:
  AIE_INLINE void add(DotInts a, DotInts b, unsigned largest) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
    if (!kSigned<T> && largest <= 128) {
      if (used + largest > 128)
        set(get());
      used += largest;
      narrow = opaque(narrow + __builtin_ia32_pmaddubsw256(reinterpret<char>(b), reinterpret<char>(a)));
      return;
    }
#endif
    wide = opaque(dot(dot(wide, even<int8>(a), even<T>(b)), odd<int8>(a), odd<T>(b)));
  }
  AIE_INLINE static lanes<uint8, 64> prepared(lanes<T, 64> b) { return reinterpret<uint8>(b); }
  AIE_INLINE DotInts get() const {
    return used ? dot(wide, reinterpret<int32>(narrow), DotInts(0x10001)) : wide;
  }
#endif

  // For an `a` that is never -128, and so can take the sign of b. That spares widening a b that is used once.
  AIE_INLINE void add_symmetric(DotInts a, DotInts b, unsigned largest) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
    if constexpr (kSigned<T>) {
      const auto bytes = reinterpret<char>(b);
      const auto signed_a = __builtin_ia32_psignb256(reinterpret<char>(a), bytes);
      const auto pairs = __builtin_ia32_pmaddubsw256(__builtin_elementwise_abs(bytes), signed_a);
      wide = dot(wide, reinterpret<int32>(pairs), DotInts(0x10001));
      return;
    }
#endif
    add(a, b, largest);
  }

  // Gives the pointer back, but only once the sums so far are there, so that no use of it moves ahead.
  AIE_INLINE const uint8 *after(const uint8 *&pointer) {
#if defined(__AVX512VNNI__)
    asm volatile("" : "+r"(pointer), "+v"(wide));
#elif defined(__AVX2__)
    if (used)
      asm volatile("" : "+r"(pointer), "+v"(narrow));
    else
      asm volatile("" : "+r"(pointer), "+v"(wide));
#endif
    return pointer;
  }

  AIE_INLINE void set(DotInts sums) {
    *this = ByteSums();
    wide = sums;
  }
};

} // namespace aie::host
