// int32 times a scale for each IRON_GROUP values, to bf16.
// `side` holds the tile's scales, and after them, with IRON_COLUMNS, one f32 column scale for each value.
#include <iron/limbs.h>

using namespace iron;

namespace {

constexpr unsigned kLimbs = limbs_of(IRON_SCALES);

// A scale as mantissa times signed power of two. Mantissas are multiplied and rounded first, where no limb
// can overflow, flush or meet an infinity. The power is then exact.
template <unsigned N> struct Factor {
  Limbs<N> mantissa;
  Bf16 power;
};

template <Format F> IRON_INLINE Factor<limbs_of(F)> factor(const uint8_t *from) {
  Decoded d = decode<F>(from);
  const Bits power = aie::select(aie::bit_and(kInfinity, d.high), kNan, is_nan(sticky<F>(d)));
  d.high = aie::bit_or(kOne, aie::bit_and(i16(0x7f), d.high));
  return {split<limbs_of(F)>(magnitude<F>(d)), as_bf16(with_sign(power, d.sign))};
}

IRON_INLINE void dequantize(const uint8_t *acc, const Factor<kLimbs> &scale, const uint8_t *columns,
                            uint8_t *out) {
  Sum value = product(split<3>(Sum(aie::to_float<float>(load<int32_t>(acc)))), scale.mantissa);
  Bf16 power = scale.power;
  if constexpr (IRON_COLUMNS) {
    const Factor<3> column = factor<kF32>(columns);
    // The smaller power goes first, so that nothing overflows or flushes unless the result does.
    const auto is_smaller =
        aie::lt(aie::bit_and(kMagnitude, as_bits(column.power)), aie::bit_and(kMagnitude, as_bits(power)));
    const Bf16 smaller = as_bf16(aie::select(as_bits(power), as_bits(column.power), is_smaller));
    power = as_bf16(aie::select(as_bits(column.power), as_bits(power), is_smaller));
    value = aie::mul(narrow(product(split<3>(value), column.mantissa)), smaller);
  }
  store(out, narrow(aie::mul(narrow(value), power)));
}

} // namespace

extern "C" void dequant_i32_bf16(Input acc, Input side, Output out) {
  const Modes modes;
  const uint8_t *columns = side + IRON_TILE / IRON_GROUP / kLanes * vector_bytes(IRON_SCALES);
  const auto next = [&](const Factor<kLimbs> &scale) IRON_ALWAYS {
    dequantize(acc, scale, columns, out);
    acc += 128, columns += 128 * IRON_COLUMNS, out += 64;
  };
  IRON_NO_UNROLL
  for (unsigned i = 0; i < IRON_TILE; i += kLanes * IRON_GROUP, side += vector_bytes(IRON_SCALES)) {
    const Factor<kLimbs> scales = factor<IRON_SCALES>(side);
    if constexpr (IRON_GROUP == 1) {
      next(scales);
    } else {
      const LimbTable<kLimbs> mantissas(scales.mantissa);
      Table powers;
      powers.set(as_bits(scales.power));
      IRON_NO_UNROLL
      for (unsigned group = 0; group < kLanes; ++group) {
        const Factor<kLimbs> scale{mantissas[group], as_bf16(powers[group])};
        IRON_UNROLL
        for (unsigned v = 0; v < IRON_GROUP / kLanes; ++v)
          next(scale);
      }
    }
  }
}
