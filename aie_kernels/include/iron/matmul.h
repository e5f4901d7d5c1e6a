// What the matmul kernels agree on. A core computes 32 output channels of one row (GEMV) or of 128 rows
// (GEMM).
#pragma once

#include "kernel.h"

namespace iron {

constexpr unsigned kGemmRows = 128;
constexpr unsigned kBlockRows = 32; // in one activation or output object
constexpr unsigned kBandRows = 8;   // multiplied at once

// A GEMM's sums and outputs are 8x8 tiles, four to a band. Its activations are 8x8 tiles too, along K.
constexpr unsigned kTilesPerBand = kLanes / 8;
constexpr unsigned kBandSumsBytes = kBandRows * kLanes * 4;

// The side buffer: the weights' trailer, then the activations' header.
constexpr unsigned kChannelScalesAt = 0, kBiasAt = 128, kTrailerBytes = 256;
constexpr unsigned kLiveRowsAt = kTrailerBytes, kRowScalesAt = kLiveRowsAt + 64;

// The bands of a block that hold real rows. The rest is padding, and is not worth computing.
IRON_INLINE unsigned live_bands(const uint8_t *side, int32_t block) {
  const int32_t rows = *reinterpret_cast<const int32_t *>(side + kLiveRowsAt) - block * int32_t(kBlockRows);
  return rows <= 0                     ? 0
         : rows >= int32_t(kBlockRows) ? kBlockRows / kBandRows
                                       : (rows + kBandRows - 1) / kBandRows;
}

constexpr unsigned kBlockSumsBytes = kBlockRows / kBandRows * kBandSumsBytes;

} // namespace iron
