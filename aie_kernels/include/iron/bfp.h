// Block floats, bfp16: 8 values share an exponent E, and each is a signed byte times 2^(E - 133).
//
// AIE2P converts and multiplies them in tiles of 8 blocks, which only streams can move. Open a stream on a
// multiple of 8 tiles, only pop it, and have at most two open for reading: `sim` refuses all else.
#pragma once

#include "kernel.h"

namespace iron {

constexpr unsigned kBfpValues = 8, kBfpBytes = 9, kBfpTileBytes = 8 * kBfpBytes;

// The format has no infinity and no NaN. They, and the one value that would round up to them, saturate.
template <int Most = kInfinity - 2, unsigned N>
IRON_INLINE aie::vector<int16_t, N> within_bfp(const aie::vector<int16_t, N> &bits) {
  const auto below = aie::min(bits, i16(Most)).template cast_to<uint16_t>();
  return aie::min(below, uint16_t(0x8000 | Most)).template cast_to<int16_t>();
}

struct RowTiles {
  aie::vector<int16_t, 64> of[4];
};

// Thirty-two bf16 values of each of 8 rows, as four tiles [row][value].
IRON_INLINE RowTiles row_tiles(const uint8_t *rows, unsigned pitch) {
  Bits halves[2][4];
  IRON_UNROLL
  for (unsigned half = 0; half < 2; ++half) {
    const auto row = [=](unsigned i) IRON_ALWAYS { return load<int16_t>(rows + (4 * half + i) * pitch); };
    const auto [upper_even, upper_odd] = aie::interleave_unzip(row(0), row(1), 8);
    const auto [lower_even, lower_odd] = aie::interleave_unzip(row(2), row(3), 8);
    const auto [first, third] = aie::interleave_unzip(upper_even, lower_even, 8);
    const auto [second, fourth] = aie::interleave_unzip(upper_odd, lower_odd, 8);
    halves[half][0] = first, halves[half][1] = second, halves[half][2] = third, halves[half][3] = fourth;
  }
  const auto tile = [&](unsigned i) IRON_ALWAYS { return aie::concat(halves[0][i], halves[1][i]); };
  return {tile(0), tile(1), tile(2), tile(3)};
}

#if __AIE_ARCH__ == 21

using BfpTile = aie::block_vector<bfp16ebs8, 64>;
using BfpReader = aie::block_vector_input_buffer_stream<bfp16ebs8, 64>;
using BfpWriter = aie::block_vector_output_buffer_stream<bfp16ebs8, 64>;

IRON_INLINE const bfp16ebs8 *as_bfp(const uint8_t *bytes) {
  return reinterpret_cast<const bfp16ebs8 *>(bytes);
}
IRON_INLINE bfp16ebs8 *as_bfp(uint8_t *bytes) { return reinterpret_cast<bfp16ebs8 *>(bytes); }

IRON_INLINE void push_bf16(BfpWriter &out, const aie::vector<int16_t, 64> &bits) {
  out.push(aie::accum<accfloat, 64>(within_bfp(bits).cast_to<bfloat16>()));
}

#endif

} // namespace iron
