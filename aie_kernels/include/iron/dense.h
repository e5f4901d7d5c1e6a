// Reading dense bf16 weights. Their slices have 8 values of K, so that a record is about as large as one of
// 4-bit codes. A slice is four vectors [channel][k % 2]. Zeros fill K up to a multiple of four slices.
#pragma once

#include "matmul.h"
#include "pairs.h"

namespace iron {

constexpr unsigned kPairBytes = 128, kSlicePairs = 4, kRecordPairs = kSlices * kSlicePairs, kLeastSlices = 4;

// A core's half of the present record.
struct DenseRecord {
  const unsigned slices;
  const unsigned pairs; // that x has too. Junk follows them, which even a weight of zero must not meet.
  const uint8_t *const weights;

  // It leaves the bias, where the record has it, in the state.
  IRON_INLINE DenseRecord(const uint8_t *w, State &state)
      : slices(state.slices()), pairs(pairs_of(state)),
        weights(w + state.command.half * slices * kSlicePairs * kPairBytes) {
    if (slices < kSlices && state.command.has_bias)
      copy<kRowSumsBytes>(state.bias,
                          w + 2 * slices * kSlicePairs * kPairBytes + state.command.half * kRowSumsBytes);
  }

  IRON_INLINE static unsigned pairs_of(const State &state) {
    const unsigned done = (state.command.slices - state.slices_left) * kSlicePairs;
    return at_most(at_least(state.command.pairs, done) - done, kRecordPairs);
  }
};

} // namespace iron
