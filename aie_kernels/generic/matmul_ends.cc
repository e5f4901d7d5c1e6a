// What every format shares: how a strip starts and ends, the staging of records that take several objects of
// IRON_OBJECT bytes, and the gathering of a band from rows of IRON_GATHERED bytes.
// IRON_WHOLE_ROWS says that some format's x has one scale for each row, or none.
// With IRON_GATES_AT, a strip may be one of gates, which then multiply the next: see matmul_gate.cc.
#include <iron/encode.h>
#include <iron/limbs.h>
#include <iron/matmul.h>

using namespace iron;

namespace {

IRON_INLINE aie::vector<int32_t, kLanes> load_row(const uint8_t *sums, unsigned row, bool has_tiles) {
  const unsigned down = has_tiles ? 32 : kRowSumsBytes, across = has_tiles ? 256 : 32;
  sums += row / kBandRows * kBandSumsBytes + row % kBandRows * down;
  const auto eight = [=](unsigned j) IRON_ALWAYS { return load<int32_t, 8>(sums + across * j); };
  return aie::concat(eight(0), eight(1), eight(2), eight(3));
}

IRON_INLINE Sum times(const Sum &v, const aie::vector<float, kLanes> &scale) {
  return product(split<3>(v), split<3>(Sum(scale)));
}

template <Format Out>
IRON_INLINE void finish(const uint8_t *sums, const State &state, unsigned row, uint8_t *work, uint8_t *y) {
  const auto bits = load_row(sums, row, state.command.has_tiles);
  if constexpr (Out == kInt32) {
    store(y, bits);
  } else {
    const Command &command = state.command;
    Sum v(IRON_WHOLE_ROWS && command.has_integer_sums ? aie::to_float<float>(bits) : bits.cast_to<float>());
    if (command.has_channel_scales)
      v = times(v, load<float>(state.channel_scales));
    if (IRON_WHOLE_ROWS && command.has_row_scales)
      v = times(v, aie::broadcast<int32_t, kLanes>(state.row_scales[row % kGemmRows]).cast_to<float>());
    v = aie::add(v, Sum(load<float>(state.bias)));
    if (IRON_GATES_AT && state.is_gates)
      store(work + 64 * row, narrow(v));
    else if (IRON_GATES_AT && command.is_gated)
      store(y, scaled(load<bfloat16>(work + IRON_GATES_AT + 64 * row), Limbs<1>{narrow(v)}));
    else if (Out == kBf16 && command.is_in_pieces)
      store(y, (state.piece ? v.extract<16>(1) : v.extract<16>(0)).to_vector<float>());
    else
      store_sum<Out>(y, v);
  }
}

} // namespace

// The first bit of `role` is the core's half of the strip, and the second says that it is one of gates.
extern "C" void matmul_begin(Input command, Output sums, Output state_bytes, int32_t role) {
  State &state = State::at(state_bytes);
  store(state_bytes, load<int32_t, 16>(command));
  state.command.half += role & 1;
  state.is_gates = role >> 1;
  state.slices_left = state.command.slices;
  state.part = state.record_at = state.staged_bytes = state.gathered_rows = 0;
  state.finished_rows = state.piece = 0;
  clear<kRowSumsBytes>(state.bias);
  clear<kRowSumsBytes>(state.channel_scales);
  const unsigned bands = (unsigned(state.command.rows) + kBandRows - 1) / kBandRows;
  IRON_PIPELINE_AT_LEAST (kBandRows, row, bands * kBandRows)
    clear<kRowSumsBytes>(sums + row * kRowSumsBytes);
}

#if IRON_OBJECT
extern "C" void matmul_stage(Input w, Output staged, Output state_bytes) {
  State &state = State::at(state_bytes);
  copy<IRON_OBJECT>(staged + state.staged_bytes, w);
  state.staged_bytes += IRON_OBJECT;
  state.record_at = 0;
}
#endif

#if IRON_GATHERED
extern "C" void matmul_gather(Input x, Output band, Output state_bytes) {
  State &state = State::at(state_bytes);
  copy<IRON_GATHERED>(band + state.gathered_rows * IRON_GATHERED, x);
  if (++state.gathered_rows == state.command.rows)
    state.gathered_rows = 0;
}
#endif

// One row at each call. Rows that leave in pieces all give their first piece, and then all their second.
#if IRON_GATES_AT
extern "C" void matmul_finish(Input sums, Output state_bytes, Output work, Output y) {
#else
extern "C" void matmul_finish(Input sums, Output state_bytes, Output y) {
  uint8_t *const work = nullptr;
#endif
  const Modes modes;
  State &state = State::at(state_bytes);
  finish<IRON_OUTPUT>(sums, state, state.finished_rows, work, y);
  if (++state.finished_rows == state.command.rows)
    state.finished_rows = 0, ++state.piece;
}
