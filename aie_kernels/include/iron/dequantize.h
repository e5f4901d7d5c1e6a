// int32 times its scales, to bf16.
#pragma once

#include "factor.h"

namespace iron {

template <unsigned N> IRON_INLINE Sum times_mantissa(const uint8_t *acc, const Factor<N> &scale) {
  return product(split<3>(Sum(aie::to_float<float>(load<int32_t>(acc)))), scale.mantissa);
}

template <unsigned N> IRON_INLINE Bf16 dequantized(const uint8_t *acc, const Factor<N> &scale) {
  return times_power(narrow(times_mantissa(acc, scale)), scale.power);
}

template <unsigned N, unsigned M>
IRON_INLINE Bf16 dequantized(const uint8_t *acc, const Factor<N> &scale, const Factor<M> &column) {
  const Sum value = product(split<3>(times_mantissa(acc, scale)), column.mantissa);
  return times_powers(narrow(value), scale.power, column.power);
}

} // namespace iron
