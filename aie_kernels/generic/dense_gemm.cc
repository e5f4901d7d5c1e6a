// Bands of bf16 activations times one record of dense bf16 weights, which is first shuffled into tiles.
#include <iron/bf16_tiles.h>
#include <iron/dense.h>

using namespace iron;

namespace {

struct Work {
  uint8_t tiles[kRecordPairs * kPairBytes];
  int32_t masks[kRecordPairs]; // all ones for each pair that x has
};

static_assert(sizeof(Work) == 4224);

} // namespace

extern "C" void IRON_TAGGED(dense_expand)(Input w, Output work_bytes, Output state_bytes) {
  Work &work = *reinterpret_cast<Work *>(work_bytes);
  const DenseRecord record(w, State::at(state_bytes));
  if (record.slices == 0) // the record holds only the bias
    return;
  IRON_PIPELINE_AT_LEAST (2 * kLeastSlices, quad, 2 * record.slices) {
    const uint8_t *from = record.weights + 2 * quad * kPairBytes;
    store_quad(work.tiles, 4 * quad, load_pairs(from), load_pairs(from + kPairBytes),
               [](const Bf16 &weights) IRON_ALWAYS { return weights; });
  }
  store(reinterpret_cast<uint8_t *>(work.masks), aie::broadcast<int32_t, kRecordPairs>(-1));
  IRON_NO_UNROLL
  for (unsigned pair = record.pairs; pair < record.slices * kSlicePairs; ++pair)
    work.masks[pair] = 0;
}

extern "C" void IRON_TAGGED(dense_gemm)(Input x, Input work_bytes, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  const Work &work = *reinterpret_cast<const Work *>(work_bytes);
  const unsigned pitch = state.command.x_pitch; // that of the widest format on these cores
  const auto x_tile = [&](unsigned k, unsigned first_row) IRON_ALWAYS {
    const auto mask = load<int16_t, 8>(reinterpret_cast<const uint8_t *>(work.masks + kSlicePairs * k));
    const Bits values = as_bits(load_tile(x + 16 * k + first_row * pitch, pitch));
    return as_bf16(aie::bit_and(values, mask.grow_replicate<kLanes>()));
  };
  if (state.slices() > 0)
    add_band<kLeastSlices>(sums + state.part * kBandSumsBytes, work.tiles, state.slices(), x_tile);
  state.next_part();
}
