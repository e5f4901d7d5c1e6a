// `cpu`'s twins of the functions of `wide` in include/iron/wide.h, on the processor's own f32 arithmetic.
#pragma once

#include <aie_api/aie.hpp>

namespace aie::host::wide {

using Words = vector<int32, 32>;
using Sum = accum<accfloat, 32>;
using Floats = lanes<float, 32>;

AIE_INLINE Floats floats(const Words &v) { return reinterpret<float>(v.lanes_); }
AIE_INLINE Words words(Floats v) { return Words(reinterpret<int32>(v)); }

template <unsigned> AIE_INLINE Words multiply_add(const Words &a, const Words &b, const Words &c) {
  return words(host::multiply_add(floats(c), floats(a), floats(b)));
}

AIE_INLINE Words reciprocal(const Words &x) { return words(1 / floats(x)); }

AIE_INLINE Words rsqrt(const Words &x) {
  // The intrinsic sets no errno, so it needs no call of the C library.
  return words(1 / __builtin_elementwise_sqrt(floats(x)));
}

AIE_INLINE Words exp2(const Sum &x) {
  const Floats shifted = x.lanes_ + 0x1.8p23f, f = x.lanes_ - (shifted - 0x1.8p23f);
  const auto step = [&](float term, Floats rest)
                        __attribute__((always_inline)) { return host::multiply_add(Floats(term), f, rest); };
  const Floats power = step(1, step(0.69314718f, step(0.24025046f, step(0.05573945f, Floats(0.00948458f)))));
  return Words(reinterpret<int32>(reinterpret<uint32>(power) + (reinterpret<uint32>(shifted) << 23)));
}

template <class Limbs> AIE_INLINE Floats sum_of(const Limbs &limbs) {
  Floats sum = limbs.limb[0].floats_;
  for (unsigned i = 1; i < sizeof limbs.limb / sizeof limbs.limb[0]; ++i)
    sum += limbs.limb[i].floats_;
  return sum;
}

AIE_INLINE Sum rough_exp2(const Sum &x) { return Sum(floats(exp2(x))); }
template <class Limbs> AIE_INLINE Sum times(const Sum &x, const Limbs &factor) {
  return Sum(x.lanes_ * sum_of(factor));
}

AIE_INLINE void store_inverse(uint8 *to, const Sum &x) {
  store_v(reinterpret_cast<float *>(to), vector<float, 32>(1 / x.lanes_));
}

template <class Limbs> AIE_INLINE Sum times_inverse(const Limbs &x, const uint8 *inverse) {
  return Sum(sum_of(x) * load_v<32>(reinterpret_cast<const float *>(inverse)).lanes_);
}

AIE_INLINE Sum scaled(const Sum &x, float factor) { return Sum(x.lanes_ * factor); }
AIE_INLINE Words quotient(const Sum &dividend, const Sum &divisor) {
  return words(dividend.lanes_ / divisor.lanes_);
}

} // namespace aie::host::wide
