// 32 int32 values times their scales, to bf16.
#pragma once

#include "factor.h"

namespace iron {

template <unsigned N> IRON_INLINE Limbs<N> integer_limbs(const uint8_t *acc) {
  return split<N>(Sum(aie::to_float<float>(load<int32_t>(acc))));
}

template <unsigned N> IRON_INLINE Bf16 dequantize(const uint8_t *acc, const Factor<N> &scale) {
  return times_power(narrow(product(integer_limbs<3>(acc), scale.mantissa)), scale.power);
}

// Two limbs of each factor come within 2^-14 of the product, which is far less than its rounding.
template <unsigned N, unsigned M>
IRON_INLINE Bf16 dequantize(const uint8_t *acc, const Factor<N> &scale, const Factor<M> &column) {
  const Limbs<2> both = split<2>(product<1>(scale.mantissa, column.mantissa));
  return times_powers(narrow(product<1>(integer_limbs<2>(acc), both)), scale.power, column.power);
}

} // namespace iron
