// Element types, and the compiler vectors that hold them.
#pragma once

#include "core.hpp"

using int8 = int8_t;
using uint8 = uint8_t;
using int16 = int16_t;
using uint16 = uint16_t;
using int32 = int32_t;
using uint32 = uint32_t;
struct int4 {};
struct uint4 {};

struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  constexpr bfloat16(float value) {
    const auto wide = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  constexpr operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

namespace aie::host {

#if defined(__AVX512BW__)
constexpr unsigned kRegisterBytes = 64;
#else
constexpr unsigned kRegisterBytes = 32;
#endif

template <class T, unsigned N> using lanes = T __attribute__((ext_vector_type(N)));

template <class T, class... Us>
concept OneOf = (__is_same(T, Us) || ...);
template <class T>
concept Integer = OneOf<T, int8, uint8, int16, uint16, int32, uint32>;
template <class T>
concept Real = Integer<T> || OneOf<T, bfloat16, float>;
template <class T>
concept Nibble = OneOf<T, int4, uint4>;

template <class T> constexpr unsigned kBits = Nibble<T> ? 4 : 8 * sizeof(T);

template <class L, class W = void, class H = void> struct Describe {
  using lane = L;
  using wider = W;
  using narrower = H;
};
template <class T> struct Element : Describe<T> {};
template <> struct Element<bfloat16> : Describe<uint16> {};
template <> struct Element<int4> : Describe<uint8, int8> {};
template <> struct Element<uint4> : Describe<uint8, uint8> {};
template <> struct Element<int8> : Describe<int8, int16, int4> {};
template <> struct Element<uint8> : Describe<uint8, uint16, uint4> {};
template <> struct Element<int16> : Describe<int16, void, int8> {};
template <> struct Element<uint16> : Describe<uint16, void, uint8> {};

template <class V> constexpr unsigned kLength = __builtin_vectorelements(V);

template <class T, class V> AIE_INLINE auto convert(V v) {
  return __builtin_convertvector(v, lanes<T, kLength<V>>);
}

template <class T, class V> AIE_INLINE auto reinterpret(V v) {
  return __builtin_bit_cast(lanes<T, sizeof(V) / sizeof(T)>, v);
}

template <class, unsigned... Is> struct Indices {};

template <unsigned N> using FirstIndices = __make_integer_seq<Indices, unsigned, N>;

template <auto Pick, class V, unsigned... Is> AIE_INLINE auto picked(V a, V b, Indices<unsigned, Is...>) {
  return __builtin_shufflevector(a, b, Pick(Is)...);
}

// Lane i of the result is lane `Pick(i)` of `a` followed by `b`.
template <unsigned N, auto Pick, class V> AIE_INLINE auto permute(V a, V b) {
  return picked<Pick>(a, b, FirstIndices<N>{});
}

// Neighbouring lanes of `a` followed by `b`. This compiles much faster than `permute`.
template <unsigned First, class V, unsigned... Is>
AIE_INLINE auto lanes_from(V a, V b, Indices<unsigned, Is...>) {
  return __builtin_shufflevector(a, b, (First + Is)...);
}

template <class V> AIE_INLINE auto join(V a, V b) {
  return lanes_from<0>(a, b, FirstIndices<2 * kLength<V>>{});
}

// `v` with part `index` replaced.
template <class V, class P> AIE_INLINE V replaced(V v, unsigned index, P piece) {
  __builtin_memcpy(reinterpret_cast<char *>(&v) + index * sizeof piece, &piece, sizeof piece);
  return v;
}

// Part `index` of `v`, in parts of N lanes.
template <unsigned N, class V> AIE_INLINE auto part(V v, unsigned index) {
  if constexpr (N == kLength<V>) {
    return v;
  } else {
    constexpr unsigned kHalf = kLength<V> / 2, kParts = kHalf / N;
    const auto low = lanes_from<0>(v, v, FirstIndices<kHalf>{});
    const auto high = lanes_from<kHalf>(v, v, FirstIndices<kHalf>{});
    return part<N>(index < kParts ? low : high, index % kParts);
  }
}

template <class V> AIE_INLINE V clamp(V v, int low, int high) {
  return __builtin_elementwise_min(__builtin_elementwise_max(v, V(low)), V(high));
}

template <class T> constexpr bool kSigned = OneOf<T, int4, int8, int16, int32>;

// Limits `v` to the range of T, when the core saturates.
template <class T, class V> AIE_INLINE V saturate(V v) {
  constexpr int kTop = (1 << (kBits<T> - kSigned<T>)) - 1;
  return saturates() ? clamp(v, kSigned<T> ? -kTop - 1 : 0, kTop) : v;
}

// Each byte as two, low nibble first. A full register is written as a shuffle, which an unzip then cancels.
template <class V> AIE_INLINE auto nibbles(V bytes) {
  constexpr unsigned N = kLength<V>;
  if constexpr (N == 64) {
    return permute<2 * N, [](unsigned i) { return i % 2 * N + i / 2; }>(bytes & 15, bytes >> 4);
  } else {
    const auto pairs = convert<uint16>(bytes);
    return reinterpret<uint8>((pairs | pairs << 4) & 0x0f0f);
  }
}

// int32 lanes to T, by the saturation mode.
template <class T, class V> AIE_INLINE lanes<T, kLength<V>> shorten(V v) {
#if defined(__AVX512BW__) && !IRON_SIM
  if constexpr (__is_same(T, int16) && kLength<V> == 32) {
    lanes<int64_t, 8> packed;
    asm("vpackssdw %2, %1, %0" : "=v"(packed) : "v"(part<16>(v, 0)), "v"(part<16>(v, 1)));
    return reinterpret<T>(permute<8, [](unsigned i) { return i % 4 * 2 + i / 4; }>(packed, packed));
  }
#endif
  return convert<T>(saturate<T>(v));
}

// Hides where a register's value came from. The optimiser would merge the shuffles on either side into worse
// ones.
template <class V> AIE_INLINE V opaque(V v) {
#if defined(__AVX2__) && !IRON_SIM
  if constexpr (sizeof v > kRegisterBytes)
    return join(opaque(part<kLength<V> / 2>(v, 0)), opaque(part<kLength<V> / 2>(v, 1)));
  else
    asm("" : "+v"(v));
#endif
  return v;
}

// A bound on the bytes, as far as the compiler can tell from the masks that made them.
AIE_INLINE unsigned known_largest(lanes<uint8, 64> v) {
  const auto is_within = [=](uint8 mask) __attribute__((always_inline)) {
    const bool within = __builtin_reduce_or(v & uint8(~mask)) == 0;
    return __builtin_constant_p(within) && within;
  };
  if (const unsigned largest = __builtin_reduce_max(v); __builtin_constant_p(largest))
    return largest;
  return is_within(15) ? 15 : is_within(31) ? 31 : is_within(63) ? 63 : 255;
}

// Adds 128. Hidden, the constant stays an addend, and merges with a zero point that the kernel subtracts.
AIE_INLINE lanes<uint8, 64> to_unsigned(lanes<int8, 64> v) {
  return reinterpret<uint8>(v) + opaque(lanes<uint8, 64>(0x80));
}

// bf16 bits to floats. With AVX-512, a shuffle with zeros takes one instruction a register and a shift three.
template <class V> AIE_INLINE lanes<float, kLength<V>> widen(V bits, Origin origin) {
  if constexpr (kRegisterBytes == 64 && sizeof bits == 64 && !kSim) {
    const V source = opaque(bits);
    if (origin == Origin::broadcast) {
      const V half = permute<32, [](unsigned i) { return i % 2 * 32 + i / 8 * 8 + i % 8 / 2; }>(V(0), source);
      return reinterpret<float>(join(half, half));
    }
    if (origin != Origin::constant)
      return reinterpret<float>(permute<64, [](unsigned i) { return i % 2 * 32 + i / 2; }>(V(0), source));
  } else if constexpr (kRegisterBytes == 64 && sizeof bits == 128 && !kSim) {
    if (origin != Origin::constant)
      return join(widen(part<32>(bits, 0), origin), widen(part<32>(bits, 1), origin));
  }
  return reinterpret<float>(convert<uint32>(bits) << 16);
}

} // namespace aie::host
