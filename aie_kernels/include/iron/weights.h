// Weight codes to bf16, exactly, before any scale.
#pragma once

#include "factor.h"

namespace iron {

using Bytes = aie::vector<int8_t, kLanes>;

// Code minus zero point, for 32 codes. int4 always has zero points, and floats never.
template <Format F, bool Zeros> IRON_INLINE Bf16 unscaled(const uint8_t *from, const Bytes &zero) {
  if constexpr (F == kInt4) {
    const Bytes codes = load<uint8_t, 16>(from).cast_to<uint4>().unpack().cast_to<int8_t>();
    return aie::to_float<bfloat16>(aie::sub(codes, zero));
  } else if constexpr (F == kInt8 && Zeros) {
    return aie::to_float<bfloat16>(aie::sub(load<int8_t>(from).unpack(), zero.unpack()));
  } else if constexpr (F == kInt8) {
    return aie::to_float<bfloat16>(load<int8_t>(from));
  } else {
    const Decoded d = decode<F>(from);
    return as_bf16(with_sign(d.high, d.sign));
  }
}

// Expands 32 MX blocks to bf16.
template <Format F>
IRON_INLINE void dequantize_blocks(const uint8_t *codes, const uint8_t *scales, uint8_t *out) {
  const Bits scale = load<uint8_t>(scales).unpack().cast_to<int16_t>();
  // Scale 0 means 2^-127, which is subnormal: it is applied as 1/2 and then 2^-126.
  const Bits first = aie::select(as_bits(constant<kOne>()), i16(power_of_two(-1)), aie::lt(scale, i16(1)));
  Table halve, power;
  halve.set(aie::select(first, kNan, aie::ge(scale, i16(255))));
  power.set(shift_left(aie::max(scale, i16(1)), 7));
  IRON_PIPELINE (block, kLanes) {
    const Bf16 value = unscaled<F, false>(codes, aie::zeros<int8_t, kLanes>());
    store(out, times_power(times_power(value, halve[block]), power[block]));
    codes += vector_bytes(F), out += 64;
  }
}

} // namespace iron
