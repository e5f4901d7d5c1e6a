// SiLU or GELU, as IRON_ACTIVATION says, of values in the format IRON_A.
// Each is g / (1 + 2^-p(g)), for a polynomial p.
#pragma once

#include "rows.h"
#include "wide.h"

namespace iron::rows {
namespace {

enum Activation { kSilu, kGelu, kErf };

// From this size on, the result is g or nothing.
constexpr int16_t kSaturated = power_of_two(IRON_ACTIVATION == kSilu ? 6 : 3);

// The terms of -p. SiLU has -log2(e) alone. For GELU's tanh form that is times sqrt(8 / pi), and the cubic
// term is 0.044715 of the linear one. The erf form is a fit, which is within 2.6e-5 of it everywhere.
constexpr float kLinear = IRON_ACTIVATION == kSilu   ? -1.44269504f
                          : IRON_ACTIVATION == kGelu ? -2.30220820f
                                                     : -2.30112133f;
constexpr float kCubic = IRON_ACTIVATION == kGelu ? -0.10294324f : -0.10677573f, kQuintic = 0.00101426439f;

constexpr float leading(float value) { return __builtin_bit_cast(float, bf16_bits(value) << 16); }

template <unsigned N> IRON_INLINE Sum exponent(const Limbs<N> &g) {
  const Limbs<2> linear{constant<bf16_bits(kLinear)>(), constant<bf16_bits(kLinear - leading(kLinear))>()};
  if constexpr (IRON_ACTIVATION == kSilu) {
    return product<1>(g, linear);
  } else {
    const Limbs<2> square = split<2>(product<1>(g, g));
    Limbs<2> cubic{constant<bf16_bits(kCubic)>(), constant<bf16_bits(kCubic - leading(kCubic))>()};
    if constexpr (IRON_ACTIVATION == kErf)
      cubic.limb[1] = narrow(aie::mac(Sum(cubic.limb[1]), square.limb[0], constant<bf16_bits(kQuintic)>()));
    const Sum start = aie::add(Sum(linear.limb[0]), Sum(linear.limb[1]));
    Sum slope = add_product<1>(start, square, cubic);
    if constexpr (IRON_ACTIVATION == kErf) // The second limb is no longer small.
      slope = aie::mac(slope, square.limb[1], cubic.limb[1]);
    return product<1>(g, split<2>(slope));
  }
}

// There are three loops, since one would be too long for a core to pipeline or for a CPU to overlap.
IRON_INLINE void denominators(Input gate, Output sums, unsigned vectors) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, vectors) {
    store(sums, aie::add(wide::rough_exp2(exponent(load_value<IRON_A>(gate))), one()).to_vector<float>());
    gate += vector_bytes(IRON_A), sums += 128;
  }
}

IRON_INLINE void invert_all(Input sums, Output inverses, unsigned vectors) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, vectors) {
    wide::store_inverse(inverses, Sum(load<float>(sums)));
    sums += 128, inverses += 128;
  }
}

template <unsigned N> IRON_INLINE Bf16 activate(const Limbs<N> &g, const uint8_t *inverse) {
  const Bits near = as_bits(narrow(wide::times_inverse(g, inverse)));
  // As integers, -infinity and the NaNs lie above all finite negative values. They are passed on.
  const Bits bits = as_bits(g.limb[0]),
             far = aie::select(bits, i16(0), aie::lt(bits, i16(kSign | kInfinity)));
  return as_bf16(aie::select(near, far, aie::ge(aie::bit_and(kMagnitude, bits), kSaturated)));
}

} // namespace
} // namespace iron::rows
