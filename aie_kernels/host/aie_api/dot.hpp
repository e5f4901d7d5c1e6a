// The widest dot-product instructions that the host has.
#pragma once

#include "floats.hpp"

namespace aie::host {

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

// Four products a lane, of signed bytes a and unsigned bytes b, over any number of registers.
template <class V> AIE_INLINE V dot_bytes(V sum, V a, V b) {
  if constexpr (constexpr unsigned kHalf = kLength<V> / 2; kHalf >= kDotLanes) {
    return join(dot_bytes(part<kHalf>(sum, 0), part<kHalf>(a, 0), part<kHalf>(b, 0)),
                dot_bytes(part<kHalf>(sum, 1), part<kHalf>(a, 1), part<kHalf>(b, 1)));
  } else if constexpr (kInt8Depth == 4) {
    return dot(sum, a, b);
  } else {
    const auto left = reinterpret<int16>(a);
    const auto right = reinterpret<uint16>(opaque(b));
    sum = dot(sum, reinterpret<int32>(left << 8 >> 8), reinterpret<int32>(right & 0xff));
    return opaque(dot(sum, reinterpret<int32>(left >> 8), reinterpret<int32>(right >> 8)));
  }
}

} // namespace aie::host
