// Any of f32, f16, bf16, e4m3 and e5m2 to any other, times a factor.
#pragma once

#include "encode.h"
#include "limbs.h"

namespace iron {

// `factor` is five words: three truncated limbs of its magnitude, its sign, and what it turns infinity into.
// There are `Least` vectors or more.
template <Format From, Format To, unsigned Least, class Word>
IRON_INLINE void convert(Input x, const Word *factor, Output out, unsigned vectors) {
  const auto word = [=](unsigned i) IRON_ALWAYS { return aie::broadcast<int16_t, kLanes>(i16(factor[i])); };
  const Limbs<3> scale{as_bf16(word(0)), as_bf16(word(1)), as_bf16(word(2))};
  const Bits sign = word(3), infinity = word(4);
  constexpr unsigned kLimbs = limbs_of(From);
  IRON_PIPELINE_AT_LEAST (Least, i, vectors) {
    const Decoded d = decode<From>(x);
    Limbs<kLimbs> value{as_bf16(d.high)};
    if constexpr (kLimbs > 1)
      value = split<kLimbs, true>(magnitude<From>(d));
    Bits kind = sticky<From>(d);
    kind = aie::select(kind, aie::max(kind, infinity), is_special(kind));
    // Only an f32 result can tell that the smallest products are missing.
    const Sum result = product<To == kF32 ? 3 : 2>(value, scale);
    store_as<To>(out, result, aie::add(d.sign, sign), kind);
    x += vector_bytes(From), out += vector_bytes(To);
  }
}

} // namespace iron
