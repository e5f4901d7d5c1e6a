// Block floats, bfp16: 8 values share an exponent E, and each is a signed byte times 2^(E - 133).
//
// AIE2P converts and multiplies them in tiles of 8 blocks, which only streams can move. Open a stream on a
// multiple of 8 tiles, only pop it, and have at most two open for reading: `sim` refuses all else.
#pragma once

#include "row_tiles.h"

namespace iron {

constexpr unsigned kBfpValues = 8, kBfpBytes = 9, kBfpTileBytes = 8 * kBfpBytes;

// The format has no infinity and no NaN. They, and the one value that would round up to them, saturate.
template <int Most = kInfinity - 2, unsigned N>
IRON_INLINE aie::vector<int16_t, N> within_bfp(const aie::vector<int16_t, N> &bits) {
  const auto below = aie::min(bits, i16(Most)).template cast_to<uint16_t>();
  return aie::min(below, uint16_t(0x8000 | Most)).template cast_to<int16_t>();
}

#if __AIE_ARCH__ == 21

using BfpTile = aie::block_vector<bfp16ebs8, 64>;
using BfpReader = aie::block_vector_input_buffer_stream<bfp16ebs8, 64>;
using BfpWriter = aie::block_vector_output_buffer_stream<bfp16ebs8, 64>;

IRON_INLINE const bfp16ebs8 *as_bfp(const uint8_t *bytes) {
  return reinterpret_cast<const bfp16ebs8 *>(bytes);
}
IRON_INLINE bfp16ebs8 *as_bfp(uint8_t *bytes) { return reinterpret_cast<bfp16ebs8 *>(bytes); }

// The multiplier widens them, since the slot that would move them is the busier one.
template <int Most = kInfinity - 2>
IRON_INLINE void push_bf16(BfpWriter &out, const aie::vector<int16_t, 64> &bits) {
  const auto ones = aie::broadcast<int16_t, 64>(kOne).cast_to<bfloat16>();
  out.push(aie::mul(within_bfp<Most>(bits).template cast_to<bfloat16>(), ones));
}

#endif

} // namespace iron
