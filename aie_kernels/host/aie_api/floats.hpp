// Float arithmetic: the host's own for `cpu`, a model of the chip's for `sim`.
#pragma once

#include "lanes.hpp"

namespace aie::host {

// Floats to bf16 bits, by the rounding mode.
template <class V> AIE_INLINE lanes<uint16, kLength<V>> narrow(V v) {
#if defined(__AVX512BF16__) && !IRON_SIM
  if constexpr (kLength<V> == 32) {
    lanes<uint16, 32> bits;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(bits) : "v"(part<16>(v, 0)), "v"(part<16>(v, 1)));
    return bits;
  } else if constexpr (kLength<V> == 64) {
    return join(narrow(part<32>(v, 0)), narrow(part<32>(v, 1)));
  }
#endif
  const auto bits = reinterpret<uint32>(v);
  const auto bias = rounds_to_even() ? 0x7fff + (bits >> 16 & 1) : (bits >> 31) * 0xffff;
  if constexpr (kSim)
    return convert<uint16>((v != v ? bits | 0x400000 : bits + bias) >> 16);
  else // all ones is a NaN too, and is cheaper to make
    return convert<uint16>(((bits + bias) | reinterpret<uint32>(v != v)) >> 16);
}

template <class V> AIE_INLINE lanes<float, kLength<V>> to_floats(V v) {
#if defined(__AVX512VBMI__) && !IRON_SIM
  if constexpr (__is_same(V, lanes<int8, 64>)) {
    // One shuffle puts 16 bytes in the last place of 2^23. Converting them would first have to extract and
    // extend.
    const auto biased = opaque(to_unsigned(v)), magic = opaque(reinterpret<uint8>(lanes<float, 16>(0x1p23f)));
    return reinterpret<float>(
               permute<256, [](unsigned i) { return i % 4 ? 64 + i % 64 : i / 4; }>(biased, magic)) -
           (0x1p23f + 0x80);
  }
#endif
  return convert<float>(v);
}

#if IRON_SIM

// One step of the float adder, on 16 lanes. Doubles hold every product and aligned sum exactly.
class Adder {
  using Floats = lanes<float, 16>;
  using Doubles = lanes<double, 16>;

  Doubles terms[9], top = 0;
  unsigned size = 0;

  // Nothing may depend on subnormals, going in or coming out.
  static Floats flush(Floats v) { return __builtin_elementwise_abs(v) < 0x1p-126f ? Floats(0) : v; }
  static Doubles binade(Floats v) {
    return convert<double>(reinterpret<float>(reinterpret<uint32>(v) & 0x7f800000));
  }

public:
  // The exponent of a product is the sum of its operands' exponents.
  __attribute__((noinline)) void add(const Floats &a, const Floats &b) {
    terms[size++] = convert<double>(flush(a)) * convert<double>(flush(b));
    top = __builtin_elementwise_max(top, binade(a) * binade(b));
  }

  // AIE2 has no guard bits: it first rounds each term to 23 bits below the largest exponent. AIE2P's rule is
  // not published, and is taken to be IEEE's.
  __attribute__((noinline)) void finish(Floats &result) const {
    const Doubles aligner = kAie2 ? (top < __builtin_inf() ? top * 0x1.8p29 : Doubles(0)) : Doubles(0);
    Doubles total = 0;
    for (unsigned i = 0; i < size; ++i)
      total += (terms[i] + aligner) - aligner;
    result = flush(convert<float>(total));
  }
};

// sum + a[0] * b[0] + ... in one step of the adder.
template <class V> V multiply_add(V sum, const V *a, const V *b, unsigned products) {
  constexpr unsigned N = kLength<V>;
  if constexpr (N < 16) {
    static_assert(N == 8);
    const auto twice_a = join(*a, *a), twice_b = join(*b, *b);
    return part<8>(multiply_add(join(sum, sum), &twice_a, &twice_b, 1), 0);
  } else {
    using Floats = lanes<float, 16>;
    for (unsigned i = 0; i < N / 16; ++i) {
      Floats &result = reinterpret_cast<Floats *>(&sum)[i];
      Adder adder;
      adder.add(result, 1);
      for (unsigned p = 0; p < products; ++p)
        adder.add(reinterpret_cast<const Floats *>(a + p)[i], reinterpret_cast<const Floats *>(b + p)[i]);
      adder.finish(result);
    }
    return sum;
  }
}

template <class V> V multiply_add(V sum, V a, V b) { return multiply_add(sum, &a, &b, 1); }
template <class V> V multiply(V a, V b) { return multiply_add(V(0), a, b); }
template <class V> V add_floats(V a, V b) { return multiply_add(a, b, V(1)); }

#else

template <class V> AIE_INLINE V multiply_add(V sum, V a, V b) {
  // A product of two bf16 values is exact, so fusing changes no finite result.
#pragma clang fp contract(fast)
  return sum + a * b;
}
template <class V> AIE_INLINE V multiply(V a, V b) { return a * b; }
template <class V> AIE_INLINE V add_floats(V a, V b) { return a + b; }

#endif

} // namespace aie::host
