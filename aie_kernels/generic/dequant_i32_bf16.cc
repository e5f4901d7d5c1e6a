// int32 times a scale for each IRON_GROUP values, to bf16.
// `side` holds the tile's scales, and after them, with IRON_COLUMNS, one f32 column scale for each value.
#include <iron/dequantize.h>

using namespace iron;

namespace {

constexpr unsigned kLimbs = limbs_of(IRON_SCALES);

IRON_INLINE void dequantize(const uint8_t *acc, const Factor<kLimbs> &scale, const uint8_t *columns,
                            uint8_t *out) {
  if constexpr (IRON_COLUMNS)
    store(out, dequantized(acc, scale, factor<kF32>(columns)));
  else
    store(out, dequantized(acc, scale));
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
      const FactorTable<kLimbs> table(scales);
      IRON_NO_UNROLL
      for (unsigned group = 0; group < kLanes; ++group) {
        const Factor<kLimbs> scale = table[group];
        IRON_UNROLL
        for (unsigned v = 0; v < IRON_GROUP / kLanes; ++v)
          next(scale);
      }
    }
  }
}
