// What every format shares: how a strip starts and ends, and the staging of records that take several objects
// of IRON_OBJECT bytes.
#include <iron/encode.h>
#include <iron/limbs.h>
#include <iron/matmul.h>

using namespace iron;

namespace {

IRON_INLINE aie::vector<int32_t, kLanes> load_row(const uint8_t *sums, unsigned row) {
  if constexpr (IRON_GEMM) {
    sums += row / kBandRows * kBandSumsBytes + row % kBandRows * 32;
    const auto tile = [=](unsigned j) IRON_ALWAYS { return load<int32_t, 8>(sums + 256 * j); };
    return aie::concat(tile(0), tile(1), tile(2), tile(3));
  } else {
    return load<int32_t>(sums + row * kRowSumsBytes);
  }
}

IRON_INLINE Sum times(const Sum &v, const aie::vector<float, kLanes> &scale) {
  return product(split<3>(v), split<3>(Sum(scale)));
}

template <Format Out>
IRON_INLINE void finish(const uint8_t *sums, const State &state, unsigned row, uint8_t *y) {
  const auto bits = load_row(sums, row);
  if constexpr (Out == kInt32) {
    store(y, bits);
  } else {
    const Command &command = state.command;
    Sum v(command.has_integer_sums ? aie::to_float<float>(bits) : bits.cast_to<float>());
    if (command.has_channel_scales)
      v = times(v, load<float>(state.channel_scales));
    if (command.has_row_scales)
      v = times(v, aie::broadcast<int32_t, kLanes>(state.row_scales[row % kGemmRows]).cast_to<float>());
    store_sum<Out>(y, aie::add(v, Sum(load<float>(state.bias))));
  }
}

} // namespace

extern "C" void matmul_begin(Input command, Output sums, Output state_bytes, int32_t half) {
  State &state = State::at(state_bytes);
  store(state_bytes, load<int32_t, 16>(command));
  state.command.half += half;
  state.slices_left = state.command.slices;
  state.part = state.record_at = state.staged_bytes = state.finished_rows = 0;
  clear<kRowSumsBytes>(state.bias);
  clear<kRowSumsBytes>(state.channel_scales);
  constexpr unsigned kPartRows = IRON_GEMM ? kBandRows : 1;
  IRON_PIPELINE_AT_LEAST (kPartRows, row, state.command.parts * kPartRows)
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

// One row at each call.
extern "C" void matmul_finish(Input sums, Output state_bytes, Output y) {
  const Modes modes;
  State &state = State::at(state_bytes);
  finish<IRON_OUTPUT>(sums, state, state.finished_rows++, y);
}
