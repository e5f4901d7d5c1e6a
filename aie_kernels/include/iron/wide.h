// Arithmetic on f32, which the chip lacks: products are made of bf16 limbs, and the rest of products.
#pragma once

#include "elementary.h"

#ifdef IRON_TWINS
#include <twins/wide.hpp>
#endif

namespace iron {

using Words = aie::vector<int32_t, kLanes>; // the bits of 32 f32 values

constexpr int32_t kSignBit = INT32_MIN, kSizeBits = INT32_MAX, kExponentBits = 0x7f800000;
constexpr int32_t kLeastNormal = 0x00800000, kUnit = 0x3f800000, kInfinite = 0x7f800000,
                  kUndefined = 0x7fc00000;

constexpr int32_t bits(float value) { return __builtin_bit_cast(int32_t, value); }

IRON_INLINE Sum as_sum(const Words &v) { return Sum(v.cast_to<float>()); }
IRON_INLINE Words as_words(const Sum &v) { return v.to_vector<float>().cast_to<int32_t>(); }
IRON_INLINE Words everywhere(int32_t word) { return aie::broadcast<int32_t, kLanes>(word); }
IRON_INLINE Words size_of(const Words &v) { return aie::bit_and(kSizeBits, v); }
IRON_INLINE auto is_undefined(const Words &v) { return aie::lt(kInfinite, size_of(v)); }
IRON_INLINE Words signed_as(const Words &size, const Words &v) {
  return aie::bit_or(size, aie::bit_and(kSignBit, v));
}

// One step of a polynomial in f. Its later terms are small, so bf16 will do for them.
IRON_INLINE Sum horner(float term, const Bf16 &f, const Bf16 &rest) {
  return aie::mac(as_sum(everywhere(bits(term))), f, rest);
}

// A processor has f32 arithmetic, so `cpu` has a twin of each function of this namespace.
#ifdef IRON_TWINS
namespace wide = aie::host::wide;
#else
namespace wide {

// a * b + c, from N limbs of each. The small products are summed apart, since an infinity makes them NaN.
template <unsigned N> IRON_INLINE Words multiply_add(const Words &a, const Words &b, const Words &c) {
  const Limbs<N> x = split<N, true>(as_sum(a)), y = split<N, true>(as_sum(b));
  const Sum large = aie::mac(as_sum(c), x.limb[0], y.limb[0]);
  Sum small = aie::mul(x.limb[1], y.limb[1]);
  if constexpr (N == 3) {
    small = aie::mac(aie::mac(small, x.limb[1], y.limb[2]), x.limb[2], y.limb[1]);
    small = aie::mac(aie::mac(small, x.limb[0], y.limb[2]), x.limb[2], y.limb[0]);
  }
  small = aie::mac(aie::mac(small, x.limb[0], y.limb[1]), x.limb[1], y.limb[0]);
  if constexpr (N == 3) {
    const Words rest = as_words(small);
    return as_words(aie::add(large, as_sum(aie::select(rest, 0, aie::ge(size_of(rest), kInfinite)))));
  } else {
    // The sign is shifted out, and not masked, which the compiler would turn into a slow `abs`.
    const Bits rest = as_bits(narrow(small));
    const auto special = aie::ge(aie::add(rest, rest).cast_to<uint16_t>(), uint16_t(2 * kInfinity));
    return as_words(aie::mac(large, as_bf16(aie::select(rest, i16(0), special)), constant<kOne>()));
  }
}

// For x in [1, 2]. The guess is the nearest bf16, so a power of two is inverted exactly.
IRON_INLINE Inverse invert_closely(const Sum &x) {
  const Limbs<2> limbs = split<2>(x);
  const Inverse rough = invert(limbs);
  const Bf16 guess = narrow(aie::mac(Sum(rough.guess), rough.guess, rough.correction));
  return {guess, narrow(aie::msc(aie::msc(one(), limbs.limb[0], guess), limbs.limb[1], guess))};
}

// Completes a function that swaps zero and infinity, given the size of its value for finite normal x.
IRON_INLINE Words swap_extremes(const Words &x, const Words &size) {
  const auto vanishes = aie::lt(size, kLeastNormal) | aie::ge(size_of(x), kInfinite);
  const Words result =
      aie::select(aie::select(size, 0, vanishes), kInfinite, aie::lt(size_of(x), kLeastNormal));
  return signed_as(aie::select(result, kUndefined, is_undefined(x)), x);
}

IRON_INLINE Words reciprocal(const Words &x) {
  const Inverse inverse = invert_closely(as_sum(aie::bit_or(kUnit, aie::bit_and(kLeastNormal - 1, x))));
  const Words y = as_words(aie::mac(Sum(inverse.guess), inverse.guess, inverse.correction));
  return swap_extremes(x, aie::add(y, aie::sub(kUnit, aie::bit_and(kExponentBits, x))));
}

IRON_INLINE Words rsqrt(const Words &x) {
  // An even power of two comes out, which leaves a value in [0.5, 2).
  const Words mantissa = aie::bit_or(bits(0.5f), aie::bit_and(2 * kLeastNormal - 1, x));
  const Bits power = aie::filter_odd(aie::sub(size_of(x), mantissa).cast_to<int16_t>(), 1);
  const Limbs<2> limbs = split<2>(as_sum(mantissa));
  const Sum root = refine_rsqrt(limbs, refine_rsqrt(limbs, refine_rsqrt(limbs, guess_rsqrt(limbs))));
  const Words y = as_words(aie::sub(root.cast_to<acc32>(), IntSum(power, 15)).cast_to<accfloat>());
  const auto negative = aie::ge(x.cast_to<uint32_t>(), uint32_t(kSignBit | kLeastNormal));
  return aie::select(swap_extremes(x, y), kUndefined, negative);
}

// For x in [-127, 128]. 2^x is as in `exp2_in_range`, with a further term and a further limb.
IRON_INLINE Words exp2(const Sum &x) {
  const Sum magic(constant<power_of_two(23) | 0x40>());
  const Sum shifted = aie::add(x, magic);
  const Limbs<2> f = split<2>(aie::sub(x, aie::sub(shifted, magic)));
  const Bf16 cubic = narrow(horner(0.05573945f, f.limb[0], constant<bf16_bits(0.00948458f)>()));
  const Bf16 square = narrow(horner(0.24025046f, f.limb[0], cubic));
  const Sum slope = aie::mac(horner(0.69314718f, f.limb[0], square), f.limb[1], square);
  const Sum power = add_product<1>(one(), f, split<2>(slope));
  const Bits n = aie::filter_even(shifted.to_vector<float>().cast_to<int16_t>(), 1);
  return as_words(aie::add(power.cast_to<acc32>(), IntSum(n, 23)).cast_to<accfloat>());
}

// The next four are as exact as a result in bf16 needs.
IRON_INLINE Sum rough_exp2(const Sum &x) { return exp2_in_range(x); }
IRON_INLINE Sum times(const Sum &x, const Limbs<2> &factor) { return product<1>(split<2>(x), factor); }

// Keeps 1 / x in 128 bytes, for `times_inverse`.
IRON_INLINE void store_inverse(uint8_t *to, const Sum &x) {
  const Inverse inverse = invert(split<2>(x));
  store(to, inverse.guess);
  store(to + 64, inverse.correction);
}

template <unsigned N> IRON_INLINE Sum times_inverse(const Limbs<N> &x, const uint8_t *inverse) {
  const Sum rough = product<1>(x, Limbs<1>{load<bfloat16>(inverse)});
  return aie::mac(rough, narrow(rough), load<bfloat16>(inverse + 64));
}

// For a finite x, and a factor that the compiler knows.
IRON_INLINE Sum scaled(const Sum &x, float factor) {
  const int high = bf16_bits(factor), low = bf16_bits(factor - __builtin_bit_cast(float, high << 16));
  const auto limb = [](int pattern)
                        IRON_ALWAYS { return as_bf16(aie::broadcast<int16_t, kLanes>(i16(pattern))); };
  return product<1>(split<2>(x), Limbs<2>{limb(high), limb(low)});
}

// For a finite dividend, and a divisor in [1, 2].
IRON_INLINE Words quotient(const Sum &dividend, const Sum &divisor) {
  const Inverse inverse = invert_closely(divisor);
  const Sum rough = product<1>(split<2>(dividend), Limbs<1>{inverse.guess});
  return as_words(aie::mac(rough, narrow(rough), inverse.correction));
}

} // namespace wide
#endif

} // namespace iron
