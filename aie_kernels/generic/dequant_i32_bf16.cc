// int32 times a scale for each IRON_GROUP values, to bf16.
// `side` holds the tile's scales, and after them, with IRON_COLUMNS, one f32 column scale for each value.
#include <iron/dequant_i32.h>

using namespace iron;

constexpr unsigned kLimbs = limbs_of(IRON_SCALES);

extern "C" void dequant_i32_bf16(Input acc, Input side, Output out) {
  const Modes modes;
  const uint8_t *columns = side + IRON_TILE / IRON_GROUP / kLanes * vector_bytes(IRON_SCALES);
  const auto next = [&](const Factor<kLimbs> &scale) IRON_ALWAYS {
    if constexpr (IRON_COLUMNS)
      store(out, dequantize(acc, scale, factor<kF32>(columns)));
    else
      store(out, dequantize(acc, scale));
    acc += 128, columns += 128 * IRON_COLUMNS, out += 64;
  };
  IRON_PIPELINE (batch, IRON_TILE / IRON_GROUP / kLanes) {
    const Factor<kLimbs> scales = factor<IRON_SCALES>(side + batch * vector_bytes(IRON_SCALES));
    if constexpr (IRON_GROUP == 1) {
      next(scales);
    } else {
      const FactorTable<kLimbs> table(scales);
      IRON_PIPELINE (group, kLanes) {
        const Factor<kLimbs> scale = table[group];
        IRON_UNROLL
        for (unsigned v = 0; v < IRON_GROUP / kLanes; ++v)
          next(scale);
      }
    }
  }
}
