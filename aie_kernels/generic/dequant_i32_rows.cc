// Rows of int32 times a scale each, and with IRON_COLUMNS a scale for each column, to bf16.
// Tiles of IRON_TILE values follow each other through the rows, which are whole vectors.
#include <iron/dequantize.h>

using namespace iron;

namespace {

constexpr unsigned kLimbs = limbs_of(IRON_SCALES), kMostRows = 64;

struct State {
  FactorTable<kLimbs> scales[kMostRows / kLanes];
  uint32_t vectors, row_step; // from the command. One scale for all has a step of zero
  uint32_t row, left;
};

static_assert(sizeof(State) <= 576);

} // namespace

extern "C" void dequant_i32_rows_begin(Input command, Input scales, Output state_bytes) {
  const Modes modes;
  State &state = *reinterpret_cast<State *>(state_bytes);
  const uint32_t *words = reinterpret_cast<const uint32_t *>(command);
  IRON_NO_UNROLL
  for (unsigned i = 0; i < kMostRows / kLanes; ++i, scales += vector_bytes(IRON_SCALES))
    state.scales[i] = FactorTable<kLimbs>(factor<IRON_SCALES>(scales));
  state.vectors = state.left = words[1];
  state.row_step = words[2];
  state.row = 0;
}

#if IRON_COLUMNS
extern "C" void dequant_i32_rows(Input acc, Input columns, Output out, Output state_bytes) {
#else
extern "C" void dequant_i32_rows(Input acc, Output out, Output state_bytes) {
#endif
  const Modes modes;
  State &state = *reinterpret_cast<State *>(state_bytes);
  IRON_NO_UNROLL
  for (unsigned rest = IRON_TILE / kLanes; rest > 0;) {
    const unsigned count = state.left < rest ? state.left : rest, row = state.row % kMostRows;
    const Factor<kLimbs> scale = state.scales[row / kLanes][row % kLanes];
    IRON_NO_UNROLL
    for (unsigned i = 0; i < count; ++i, acc += 128, out += 64) {
#if IRON_COLUMNS
      store(out, dequantized(acc, scale, factor<IRON_COLUMN_SCALES>(columns)));
      columns += vector_bytes(IRON_COLUMN_SCALES);
#else
      store(out, dequantized(acc, scale));
#endif
    }
    rest -= count;
    if ((state.left -= count) == 0)
      state.left = state.vectors, state.row += state.row_step;
  }
}
