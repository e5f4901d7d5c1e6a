// Bands of bf16 activations times one record of dense bf16 weights.
#include <iron/bf16_tiles.h>
#include <iron/dense.h>

using namespace iron;

extern "C" void IRON_TAGGED(dense_expand)(Input w, Output expanded, Output state_bytes) {
  const DenseRecord record(w, State::at(state_bytes));
  if (record.slices == 0) // the record holds only the bias
    return;
  IRON_PIPELINE_AT_LEAST (2 * kLeastSlices, quad, 2 * record.slices) {
    const uint8_t *from = record.weights + 2 * quad * kPairBytes;
    store_quad<true>(expanded, 4 * quad, load_pairs(from), load_pairs(from + kPairBytes),
                     [](const Bf16 &weights) IRON_ALWAYS { return weights; });
  }
}

// The rows of x lie as far apart as those of the widest format on these cores.
extern "C" void IRON_TAGGED(dense_gemm)(Input x, Input expanded, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  if (const unsigned pairs = DenseRecord::pairs_of(state))
    add_band<true>(sums + state.part * kBandSumsBytes, x, state.command.x_pitch, expanded, pairs);
  state.next_part();
}
