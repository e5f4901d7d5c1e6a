// Writing any float format, rounded to nearest even.
#pragma once

#include "decode.h"

namespace iron {

// Rounds to a multiple of the last place of `Magic`, a bf16 pattern taken as an f32, and gives the multiple.
// The float adder does the rounding.
template <int Magic> IRON_INLINE Bits round_to_units(const Sum &v) {
  const Sum magic(constant<Magic>());
  return aie::sub(aie::add(v, magic).cast_to<acc32>(), magic.cast_to<acc32>()).template to_vector<int16_t>();
}

// The code of a magnitude, given what it would be if the format had no subnormals and no largest value.
template <Format F> IRON_INLINE Bits limit_code(const Bits &normal, const Sum &magnitude) {
  constexpr Minifloat kFormat = minifloat(F);
  const Bits subnormal = round_to_units<power_of_two(24 - kFormat.bias - kFormat.mantissa_bits)>(magnitude);
  // Below the smallest normal value the normal reading is too small, and above it the subnormal one is
  // capped.
  const Bits code = aie::max(normal, aie::min(subnormal, i16(1 << kFormat.mantissa_bits)));
  return aie::min(code, i16(F == kF16 ? kFormat.infinity : kFormat.largest));
}

// The code of a magnitude that is not NaN, with gradual underflow. fp8 and fp4 saturate; f16 overflows to
// infinity.
template <Format F> IRON_INLINE Bits encode(const Sum &magnitude) {
  constexpr Minifloat kFormat = minifloat(F);
  const IntSum rebias = Sum(constant<power_of_two(-kFormat.bias)>()).template cast_to<acc32>();
  const IntSum fields = aie::sub(magnitude.cast_to<acc32>(), rebias);
  return limit_code<F>(fields.to_vector<int16_t>(23 - kFormat.mantissa_bits), magnitude);
}

// The same for a bf16 pattern, to fp8 or fp4. Placed so that the bits to keep are the top half of an f32, it
// is rounded by narrowing, which costs a CPU much less than a rounding shift.
template <Format F> IRON_INLINE Bits encode(const Bits &pattern) {
  constexpr Minifloat kFormat = minifloat(F);
  const Bits fields = as_bits(narrow(IntSum(pattern, 9 + kFormat.mantissa_bits).cast_to<accfloat>()));
  return limit_code<F>(aie::sub(fields, i16((127 - kFormat.bias) << kFormat.mantissa_bits)),
                       Sum(as_bf16(pattern)));
}

template <Format F> IRON_INLINE void store_codes(uint8_t *to, const Bits &code, const Bits &sign) {
  if constexpr (bits_of(F) == 16) {
    store(to, with_sign(code, sign));
  } else {
    const Bits full = aie::select(code, aie::bit_or(i16(1 << (bits_of(F) - 1)), code), aie::lt(sign, i16(0)));
    const auto bytes = full.cast_to<uint16_t>().pack();
    if constexpr (bits_of(F) == 8)
      store(to, bytes);
    else
      store(to, bytes.pack().template cast_to<uint8_t>());
  }
}

// Stores `magnitude` with `sign`, but infinity or NaN in the lanes where the bf16 pattern `kind` is one.
template <Format F>
IRON_INLINE void store_as(uint8_t *to, const Sum &magnitude, const Bits &sign, const Bits &kind) {
  const auto special = is_special(kind);
  if constexpr (F == kF32) {
    const Decoded d = split_halves(magnitude.to_vector<float>());
    store(to, join_halves(with_sign(aie::select(d.high, kind, special), sign),
                          aie::select(d.low, i16(0), special)));
  } else if constexpr (F == kBf16) {
    store_codes<F>(to, aie::select(as_bits(narrow(magnitude)), kind, special), sign);
  } else {
    constexpr Minifloat kFormat = minifloat(F);
    const Bits code =
        aie::select(encode<F>(magnitude), i16(F == kF16 ? kFormat.infinity : kFormat.largest), special);
    store_codes<F>(to, aie::select(code, i16(kFormat.nan), is_nan(kind)), sign);
  }
}

// Stores a signed sum as f32, f16 or bf16.
template <Format F> IRON_INLINE void store_sum(uint8_t *to, const Sum &v) {
  if constexpr (F == kF32) {
    store(to, v.to_vector<float>());
  } else if constexpr (F == kBf16) {
    store(to, narrow(v));
  } else {
    const Decoded d = split_halves(v.to_vector<float>());
    store_as<F>(to, magnitude<kF32>(d), d.sign, sticky<kF32>(d));
  }
}

} // namespace iron
