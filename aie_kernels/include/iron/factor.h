// Products of values of any size.
#pragma once

#include "limbs.h"

namespace iron {

// A value as mantissa times signed power of two. Mantissas are multiplied and rounded first, where no limb
// can overflow, flush or meet an infinity. The power, which also carries zero, infinity and NaN, is then
// exact.
template <unsigned N> struct Factor {
  Limbs<N> mantissa;
  Bits power;
};

template <Format F> IRON_INLINE Factor<limbs_of(F)> factor(const uint8_t *from) {
  Decoded d = decode<F>(from);
  const Bits power =
      with_sign(aie::select(aie::bit_and(kInfinity, d.high), kNan, is_nan(sticky<F>(d))), d.sign);
  d.high = aie::bit_or(kOne, aie::bit_and(i16(0x7f), d.high));
  if constexpr (F == kBf16)
    return {{as_bf16(d.high)}, power};
  else
    return {split<limbs_of(F)>(magnitude<F>(d)), power};
}

template <unsigned N> class FactorTable {
  LimbTable<N> mantissas;
  Table powers;

public:
  IRON_INLINE explicit FactorTable(const Factor<N> &factors) : mantissas(factors.mantissa) {
    powers.set(factors.power);
  }
  IRON_INLINE Factor<N> operator[](unsigned group) const { return {mantissas[group], powers[group]}; }
};

IRON_INLINE Bf16 times_power(const Bf16 &v, const Bits &power) { return narrow(aie::mul(v, as_bf16(power))); }

// For a v that is zero or at least one. The smaller power goes first, so nothing overflows or flushes early.
IRON_INLINE Bf16 times_powers(const Bf16 &v, const Bits &a, const Bits &b) {
  const auto swap = aie::lt(aie::bit_and(kMagnitude, b), aie::bit_and(kMagnitude, a));
  return times_power(times_power(v, aie::select(a, b, swap)), aie::select(b, a, swap));
}

} // namespace iron
