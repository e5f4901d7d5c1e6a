// Reading any float format exactly.
#pragma once

#include "formats.h"
#include "kernel.h"

namespace iron {

// Floats in integer lanes, where signs, zeros and NaNs are safe: the chip's float unit keeps none of them.
struct Decoded {
  Bits high; // the upper half of the magnitude as an f32, which is also its bf16 truncation
  Bits low;  // the lower half
  Bits sign; // only the top bit counts
};

IRON_INLINE Bits with_sign(const Bits &magnitude, const Bits &sign) {
  return aie::bit_or(magnitude, aie::bit_and(kSign, sign));
}

IRON_INLINE aie::vector<float, kLanes> join_halves(const Bits &high, const Bits &low) {
  const auto [first, second] = aie::interleave_zip(low, high, 1);
  return aie::concat(first, second).cast_to<float>();
}

IRON_INLINE Decoded split_halves(const aie::vector<float, kLanes> &v) {
  const auto halves = v.cast_to<int16_t>();
  const auto [low, high] = aie::interleave_unzip(halves.extract<kLanes>(0), halves.extract<kLanes>(1), 1);
  return {aie::bit_and(kMagnitude, high), low, high};
}

template <Format F> IRON_INLINE Sum magnitude(const Decoded &d) {
  if constexpr (limbs_of(F) == 1)
    return Sum(as_bf16(d.high));
  else
    return Sum(join_halves(d.high, d.low));
}

// The high half, with its last bit set if any lower one is. It compares with any even pattern as the value
// does.
template <Format F> IRON_INLINE Bits sticky(const Decoded &d) {
  if constexpr (limbs_of(F) == 1)
    return d.high;
  else
    return aie::bit_or(d.high, aie::min(d.low.cast_to<uint16_t>(), uint16_t(1)).cast_to<int16_t>());
}

IRON_INLINE auto is_nan(const Bits &magnitude) { return aie::lt(kInfinity, magnitude); }
IRON_INLINE auto is_special(const Bits &magnitude) { return aie::ge(magnitude, kInfinity); }

// The chip shifts only on the way into or out of an accumulator.
IRON_INLINE Bits shift_left(const Bits &v, int count) { return IntSum(v, count).to_vector<int16_t>(); }

// fp8 or fp4 codes, sign-extended.
template <Format F> IRON_INLINE Decoded decode_codes(const Bits &codes) {
  constexpr Minifloat kFormat = minifloat(F);
  const Bits code = aie::bit_and(i16((1 << (bits_of(F) - 1)) - 1), codes);
  const Bits normal = aie::add(shift_left(code, 7 - kFormat.mantissa_bits), i16(power_of_two(-kFormat.bias)));
  // Read as normal, a subnormal code gives f where it means 2f - 2^(1 - bias). That is below f for those
  // codes only.
  const Sum offset(constant<0x8000 | power_of_two(1 - kFormat.bias)>());
  Bits high =
      aie::min(normal, as_bits(narrow(aie::mac(offset, as_bf16(normal), constant<power_of_two(1)>()))));
  if constexpr (kFormat.infinity != kAbsent) {
    high = aie::select(high, kInfinity, aie::ge(code, i16(kFormat.infinity)));
    high = aie::select(high, kNan, aie::lt(i16(kFormat.infinity), code));
  } else if constexpr (kFormat.nan != kAbsent) {
    high = aie::select(high, kNan, aie::ge(code, i16(kFormat.nan)));
  }
  return {high, aie::zeros<int16_t, kLanes>(), codes};
}

// The value of an f16 code without its sign, where `unit` is the bf16 pattern of what exponent field 0 stands
// for.
IRON_INLINE Sum f16_magnitude(const Bits &code, const Bits &unit) {
  // Give a subnormal the smallest normal exponent, and then subtract the leading one that it gained.
  const auto subnormal = aie::lt(code, i16(0x400));
  const IntSum fields(aie::select(code, aie::add(code, i16(0x400)), subnormal), 13);
  const Bits gained = aie::select(i16(0), aie::add(unit, i16(0x80)), subnormal);
  return aie::sub(aie::add(fields, Sum(as_bf16(unit)).cast_to<acc32>()).cast_to<accfloat>(),
                  Sum(as_bf16(gained)));
}

IRON_INLINE Decoded decode_f16(const Bits &bits) {
  const Bits code = aie::bit_and(kMagnitude, bits);
  const Decoded finite =
      split_halves(f16_magnitude(code, as_bits(constant<power_of_two(-15)>())).to_vector<float>());
  const Bits high = aie::select(finite.high, aie::bit_or(kInfinity, finite.high), aie::ge(code, i16(0x7c00)));
  return {high, finite.low, bits};
}

template <Format F> IRON_INLINE Decoded decode(const uint8_t *from) {
  if constexpr (F == kF32) {
    return split_halves(load<float>(from));
  } else if constexpr (F == kF16) {
    return decode_f16(load<int16_t>(from));
  } else if constexpr (F == kBf16) {
    const Bits bits = load<int16_t>(from);
    return {aie::bit_and(kMagnitude, bits), aie::zeros<int16_t, kLanes>(), bits};
  } else if constexpr (F == kE2m1) {
    return decode_codes<F>(load<uint8_t, 16>(from).cast_to<int4>().unpack().unpack());
  } else {
    return decode_codes<F>(load<int8_t>(from).unpack());
  }
}

template <class Magnitude> struct Rescaled {
  Magnitude magnitude; // a sum, or a bf16 pattern where that is exact
  Bits sign;
};

// Reads finite values times 2^(delta / 128), by adding to their exponents. What underflows is left far below
// one. Without `Subnormals`, a zero or subnormal of bf16 or f32 counts as about 2^-127.
template <Format F, bool Subnormals> IRON_INLINE auto rescale(const uint8_t *from, const Bits &delta) {
  const auto shifted = [&](const auto &pattern)
                           IRON_ALWAYS { return aie::max(aie::add(delta, pattern), i16(0)); };
  if constexpr (F == kF16) {
    const Bits bits = load<int16_t>(from);
    return Rescaled<Sum>{f16_magnitude(aie::bit_and(kMagnitude, bits), shifted(i16(power_of_two(-15)))),
                         bits};
  } else if constexpr (Subnormals) {
    Decoded d = decode<F>(from);
    const auto subnormal = aie::lt(d.high, i16(0x80));
    const Bits gained = aie::select(i16(0), shifted(i16(0x80)), subnormal);
    d.high = shifted(aie::select(d.high, aie::add(d.high, i16(0x80)), subnormal));
    return Rescaled<Sum>{aie::sub(magnitude<F>(d), Sum(as_bf16(gained))), d.sign};
  } else {
    Decoded d = decode<F>(from);
    d.high = shifted(d.high);
    if constexpr (F == kBf16)
      return Rescaled<Bits>{d.high, d.sign};
    else
      return Rescaled<Sum>{magnitude<F>(d), d.sign};
  }
}

} // namespace iron
