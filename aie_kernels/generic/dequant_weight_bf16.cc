// (code - zero point) times a scale for each IRON_GROUP weights, to bf16.
// `side` holds the tile's scales, and after them, with IRON_ZEROS, one byte of zero point for each group.
#include <iron/weights.h>

using namespace iron;

namespace {

template <Format Scales>
IRON_INLINE void dequantize_groups(const uint8_t *codes, const uint8_t *scales, const uint8_t *zeros,
                                   uint8_t *out) {
  const LimbTable table(split_scale<Scales>(scales));
  IRON_PIPELINE (group, kLanes) {
    const auto scale = table[group];
    const Bytes zero =
        IRON_ZEROS ? aie::broadcast<int8_t, kLanes>(int8_t(zeros[group])) : aie::zeros<int8_t, kLanes>();
    IRON_UNROLL
    for (unsigned v = 0; v < IRON_GROUP / kLanes; ++v, codes += vector_bytes(IRON_CODES), out += 64)
      store(out, scaled(unscaled<IRON_CODES, IRON_ZEROS>(codes, zero), scale));
  }
}

template <>
IRON_INLINE void dequantize_groups<kE8m0>(const uint8_t *codes, const uint8_t *scales, const uint8_t *,
                                          uint8_t *out) {
  dequantize_blocks<IRON_CODES>(codes, scales, out);
}

} // namespace

extern "C" void dequant_weight_bf16(Input codes, Input side, Output out) {
  const Modes modes;
  constexpr unsigned kBatches = IRON_TILE / IRON_GROUP / kLanes;
  const uint8_t *zeros = side + kBatches * vector_bytes(IRON_SCALES);
  IRON_NO_UNROLL
  for (unsigned i = 0; i < kBatches; ++i)
    dequantize_groups<IRON_SCALES>(codes + i * IRON_GROUP * vector_bytes(IRON_CODES),
                                   side + i * vector_bytes(IRON_SCALES), zeros + i * kLanes * IRON_ZEROS,
                                   out + i * IRON_GROUP * 64);
}
