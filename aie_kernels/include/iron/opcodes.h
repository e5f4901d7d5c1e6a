// The arithmetic of formulas, on 32 values of f32 at a time. docs/formulas.md states the error of each.
//
// The chip has no f32 comparison, so order, signs and special values are read from the bits.
#pragma once

#include "wide.h"

namespace iron::formula {

IRON_INLINE Words exp2(const Words &x) {
  return aie::select(wide::exp2(clamp<-127, 128>(as_sum(x))), kUndefined, is_undefined(x));
}

// x is (1 + f) * 2^k, with 1 + f between the roots of 1/2 and of 2. A polynomial gives the logarithm of that.
IRON_INLINE Words log2(const Words &x) {
  const Words power = aie::bit_and(-kLeastNormal, aie::sub(size_of(x), bits(0.70710678f)));
  const Limbs<2> f = split<2>(aie::sub(as_sum(aie::sub(size_of(x), power)), one()));
  const Bf16 quintic = narrow(horner(0.31400166f, f.limb[0], constant<bf16_bits(-0.21530418f)>()));
  const Bf16 quartic = narrow(horner(-0.36348749f, f.limb[0], quintic));
  const Bf16 cubic = narrow(horner(0.48017307f, f.limb[0], quartic));
  const Limbs<2> square = split<2>(horner(-0.72134752f, f.limb[0], cubic));
  const Sum slope = add_product<1>(as_sum(everywhere(bits(1.44269504f))), f, square);
  const Bf16 whole = aie::to_float<bfloat16>(aie::filter_odd(power.cast_to<int16_t>(), 1)); // 128 times k
  Words y = as_words(add_product<1>(aie::mul(whole, constant<power_of_two(-7)>()), f, split<2>(slope)));
  y = aie::select(y, x, aie::ge(x, kInfinite));
  y = aie::select(y, kUndefined, aie::lt(x, 0));
  return aie::select(y, kSignBit | kInfinite, aie::lt(size_of(x), kLeastNormal));
}

// The first half of tanh: e^(-2|x|). In one loop the two would be too long for a core to pipeline.
IRON_INLINE Words decay(const Words &x) {
  return wide::exp2(wide::scaled(as_sum(aie::min(size_of(x), bits(16.0f))), -2 * 1.44269504f));
}

// (1 - e) / (1 + e), for e = decay(x). Near zero that cancels, and there tanh(x) is x.
IRON_INLINE Words tanh(const Words &x, const Words &e) {
  const Words y = wide::quotient(aie::sub(one(), as_sum(e)), aie::add(one(), as_sum(e)));
  return aie::select(signed_as(aie::min(y, kUnit), x), x,
                     aie::lt(size_of(x), bits(0x1p-6f)) | is_undefined(x));
}

// An integer that orders as the float does, with both zeros equal. The same function turns it back.
IRON_INLINE Words ordered(const Words &x) { return aie::select(x, aie::sub(kSignBit, x), aie::lt(x, 0)); }

// `flip` is the sign bit for a minimum, and else zero. Either way a NaN gets the largest rank.
IRON_INLINE Words rank(const Words &x, const Words &flip) {
  return aie::select(ordered(aie::add(x, flip)), kUndefined, is_undefined(x));
}

IRON_INLINE Words unrank(const Words &rank, const Words &flip) { return aie::add(ordered(rank), flip); }

IRON_INLINE Words extreme(const Words &a, const Words &b, const Words &flip) {
  return unrank(aie::max(rank(a, flip), rank(b, flip)), flip);
}

// A truth is 1 or 0. This gives 1 where a < b, and `if_equal` where a == b.
IRON_INLINE Words less(const Words &a, const Words &b, const Words &if_equal) {
  const Words x = ordered(a), y = ordered(b);
  const Words truth = aie::select(aie::select(if_equal, 0, aie::lt(y, x)), kUnit, aie::lt(x, y));
  return aie::select(truth, 0, aie::lt(kInfinite, aie::max(size_of(a), size_of(b))));
}

} // namespace iron::formula
