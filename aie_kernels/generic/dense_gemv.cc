// Up to IRON_ROWS rows of bf16 activations times one record of dense bf16 weights.
#include <iron/dense.h>

using namespace iron;

extern "C" void IRON_TAGGED(dense_gemv)(Input x, Input w, Output sums, Output state_bytes) {
  constexpr unsigned kRows = at_most(IRON_ROWS, PairSums::kRowsAtOnce), kPitch = 4 * kRecordPairs;
  const Modes modes;
  State &state = State::at(state_bytes);
  const DenseRecord record(w, state);
  sums += state.first_row() * kRowSumsBytes;
  IRON_LOOP (block, IRON_ROWS == 1 ? 1 : (state.rows() + kRows - 1) / kRows) {
    PairSums products[kRows];
    const auto add_pair = [&](unsigned pair) IRON_ALWAYS {
      const WeightPairs weights = stream_pairs(record.weights + pair * kPairBytes);
      IRON_UNROLL
      for (unsigned row = 0; row < kRows; ++row)
        products[row].add(weights.half, load_x_pair(x + row * kPitch, pair));
    };
    if (record.pairs == kRecordPairs) {
      IRON_PIPELINE (quad, kRecordPairs / 2)
        add_pair(2 * quad), add_pair(2 * quad + 1);
    } else {
      IRON_LOOP (pair, record.pairs)
        add_pair(pair);
    }
    IRON_UNROLL
    for (unsigned row = 0; row < kRows; ++row, x += kPitch, sums += kRowSumsBytes)
      store(sums, aie::add(Sum(load<float>(sums)), products[row].total()).to_vector<float>());
  }
  state.next_part();
}
