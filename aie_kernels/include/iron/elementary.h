// exp2, reciprocal and rsqrt, from bf16 multiplies and integer operations. The chips' own are up to 6% off,
// and AIE2 lacks some. Each takes a Sum, for use inside a longer formula, or a Bf16, for which it is within
// one ulp of the true value on every input. Subnormal inputs and results count as zero.
#pragma once

#include "limbs.h"

namespace iron {

// The bf16 nearest to a constant.
constexpr int bf16_bits(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

IRON_INLINE Sum one() { return Sum(constant<kOne>()); }

// Limits x to [Low, High], for Low < 0 < High. Floats of one sign order as their bits do.
template <int Low, int High> IRON_INLINE Sum clamp(const Sum &x) {
  const auto above = aie::min(x.to_vector<float>().cast_to<uint32_t>(), uint32_t(bf16_bits(Low)) << 16);
  return Sum(aie::min(above.template cast_to<int32_t>(), bf16_bits(High) << 16).template cast_to<float>());
}

// 2^x to 0.1%, for x in [-127, 128]. It is exact at whole numbers, but 0 at -127.
IRON_INLINE Sum exp2_in_range(const Sum &x) {
  // The adder rounds x to a whole number n, and leaves n in the low bits.
  const Sum magic(constant<power_of_two(23) | 0x40>());
  const Sum shifted = aie::add(x, magic);
  const Sum fraction = aie::sub(x, aie::sub(shifted, magic));
  // A cubic. Its linear term is f - 0.307 f, so that most of it takes f unrounded.
  const Bf16 f = narrow(fraction);
  const Bf16 curve =
      narrow(aie::mac(Sum(constant<bf16_bits(0.2421875f)>()), f, constant<bf16_bits(0.0542f)>()));
  const Sum line = aie::mac(aie::add(fraction, one()), f, constant<bf16_bits(-0.306640625f)>());
  const Sum power = aie::mac(line, narrow(aie::mul(f, f)), curve);
  const Bits n = aie::filter_even(shifted.to_vector<float>().cast_to<int16_t>(), 1);
  return aie::add(power.cast_to<acc32>(), IntSum(n, 23)).cast_to<accfloat>();
}

// 2^x to 0.1%, for any x. -infinity gives 0. A NaN counts as the infinity of its sign.
IRON_INLINE Sum exp2(const Sum &x) { return exp2_in_range(clamp<-127, 128>(x)); }

// 1/x is guess * (1 + correction), to 0.03%.
struct Inverse {
  Bf16 guess, correction;
};

// For 2^-100 <= |x| <= 2^100. Negating the exponent is right to 5%, and a series in the error does the rest.
template <unsigned N> IRON_INLINE Inverse invert(const Limbs<N> &x) {
  const Bf16 guess = as_bf16(aie::sub(i16(0x7ef3), as_bits(x.limb[0])));
  Sum error = one();
  IRON_UNROLL
  for (unsigned i = 0; i < N; ++i)
    error = aie::msc(error, x.limb[i], guess);
  const Bf16 e = narrow(error);
  return {guess, narrow(aie::mac(error, e, e))};
}

// 1/x to 0.03%, for 2^-100 <= |x| <= 2^100.
IRON_INLINE Sum reciprocal(const Sum &x) {
  const Inverse inverse = invert(split<2>(x));
  return aie::mac(Sum(inverse.guess), inverse.guess, inverse.correction);
}

// Halving the exponent gives 1/sqrt(x) to 4%.
IRON_INLINE Sum guess_rsqrt(const Limbs<2> &x) {
  return Sum(as_bf16(aie::sub(i16(0x5f37), IntSum(as_bits(x.limb[0])).to_vector<int16_t>(1))));
}

// One Newton step.
IRON_INLINE Sum refine_rsqrt(const Limbs<2> &x, const Sum &root) {
  const Limbs<1> r{narrow(root)};
  const Bf16 excess = narrow(add_product<1>(Sum(constant<0x8000 | kOne>()), split<2>(product<1>(x, r)), r));
  return aie::msc(Sum(r.limb[0]), excess, as_bf16(aie::sub(as_bits(r.limb[0]), i16(0x80))));
}

// 1/sqrt(x) to 0.02%, for 2^-100 <= x <= 2^100.
IRON_INLINE Sum rsqrt(const Sum &x) {
  const Limbs<2> limbs = split<2>(x);
  Sum root = guess_rsqrt(limbs);
  IRON_NO_UNROLL
  for (unsigned step = 0; step < 2; ++step)
    root = refine_rsqrt(limbs, root);
  return root;
}

IRON_INLINE Bf16 exp2(const Bf16 &x) {
  const Bits y = as_bits(narrow(exp2(Sum(x))));
  const Bits normal = aie::select(y, i16(0), aie::lt(y, i16(0x80)));
  return as_bf16(aie::select(normal, kNan, is_nan(aie::bit_and(kMagnitude, as_bits(x)))));
}

// Completes a function that swaps zero and infinity, given its value y for finite normal x.
IRON_INLINE Bf16 swap_extremes(const Bits &x, const Bits &y) {
  const Bits size = aie::bit_and(kMagnitude, x);
  Bits result = aie::select(y, i16(0), is_special(size) | aie::lt(y, i16(0x80)));
  result = aie::select(result, kInfinity, aie::lt(size, i16(0x80)));
  return as_bf16(with_sign(aie::select(result, kNan, is_nan(size)), x));
}

IRON_INLINE Bf16 reciprocal(const Bf16 &x) {
  const Bits bits = as_bits(x), mantissa = aie::bit_or(kOne, aie::bit_and(i16(0x7f), bits));
  const Bits y = as_bits(narrow(reciprocal(Sum(as_bf16(mantissa)))));
  return swap_extremes(bits, aie::add(y, aie::sub(kOne, aie::bit_and(kInfinity, bits))));
}

IRON_INLINE Bf16 rsqrt(const Bf16 &x) {
  // An even power of two comes out, which leaves a value in [0.5, 2).
  const Bits bits = as_bits(x), mantissa = aie::bit_or(i16(power_of_two(-1)), aie::bit_and(i16(0xff), bits));
  const Bits power = aie::sub(aie::bit_and(kMagnitude, bits), mantissa);
  const Bits y =
      aie::sub(as_bits(narrow(rsqrt(Sum(as_bf16(mantissa))))), IntSum(power).to_vector<int16_t>(1));
  const auto negative = aie::ge(bits.cast_to<uint16_t>(), uint16_t(0x8080));
  return as_bf16(aie::select(as_bits(swap_extremes(bits, y)), kNan, negative));
}

} // namespace iron
