// Any of f32, f16, bf16, e4m3 and e5m2 to any other, times a factor.
// `factor` is five 16-bit words: three truncated limbs of its magnitude, its sign, and what it turns infinity
// into.
#include <iron/encode.h>
#include <iron/limbs.h>

using namespace iron;

extern "C" void convert_fp8(Input x, Input factor, Output out) {
  const Modes modes;
  const auto word = [=](unsigned i) IRON_ALWAYS {
    return aie::broadcast<int16_t, kLanes>(reinterpret_cast<const int16_t *>(factor)[i]);
  };
  const Limbs<3> scale{as_bf16(word(0)), as_bf16(word(1)), as_bf16(word(2))};
  const Bits sign = word(3), infinity = word(4);
  constexpr unsigned kLimbs = limbs_of(IRON_INPUT);
  IRON_NO_UNROLL
  for (unsigned i = 0; i < IRON_TILE;
       i += kLanes, x += vector_bytes(IRON_INPUT), out += vector_bytes(IRON_OUTPUT)) {
    const Decoded d = decode<IRON_INPUT>(x);
    Limbs<kLimbs> value{as_bf16(d.high)};
    if constexpr (kLimbs > 1)
      value = split<kLimbs, true>(magnitude<IRON_INPUT>(d));
    Bits kind = sticky<IRON_INPUT>(d);
    kind = aie::select(kind, aie::max(kind, infinity), is_special(kind));
    // Only an f32 result can tell that the smallest products are missing.
    const Sum result = product<IRON_OUTPUT == kF32 ? 3 : 2>(value, scale);
    store_as<IRON_OUTPUT>(out, result, aie::add(d.sign, sign), kind);
  }
}
