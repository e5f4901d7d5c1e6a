// One band of int8 activations, with a scale for each slice, times one record of integer weights.
// The chip multiplies eight rows as fast as one. Unlike the GEMM, this takes the codes as they lie, so that
// it fits beside the GEMV's staged records.
#include <iron/int8_tiles.h>

using namespace iron;

namespace {

static_assert(kShort);

constexpr unsigned kPitch = 320; // the rows were gathered from whole objects

IRON_INLINE void add_slice(const Tiles &x, const WideBf16 &x_scales, const Record &record, unsigned slice,
                           uint8_t *sums) {
  alignas(64) uint8_t factors[kSpansPerSlice][kGroupBytes], zero_points[kTilesPerBand][64];
  const IntTile start = magic<64>().cast_to<acc32>();
  IntTile zeros[kSpansPerSlice];
  WideBf16 x_sums[kSpansPerSlice];
  IRON_UNROLL
  for (unsigned half = 0; half < kSpansPerSlice; ++half) {
    if constexpr (kHasGroupScales)
      store_factors(factors[half], record, (slice * kSlice + half * kSpan) / IRON_GROUP);
    zeros[half] = start;
    if constexpr (kMidpoint != 0 && !IRON_ZEROS)
      zeros[half] = times_midpoint(x, half);
    if constexpr (IRON_OFFSETS)
      x_sums[half] = scaled_sums(zeros[half], x_scales);
  }
  if constexpr (IRON_ZEROS) {
    const Tiles points = spread(record.zeros(slice * kSlice / IRON_GROUP));
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      store(zero_points[j], points.tile[j]);
  }
  IRON_PIPELINE (j, kTilesPerBand) {
    Band c[2] = {start, start};
    IRON_UNROLL
    for (unsigned s = 0; s < 2; ++s) {
      const auto [first, second] = load_pair<IRON_BITS>(record.codes(slice), kTilesPerBand * s + j);
      c[0].mac(x.tile[s], aie::transpose(first.cast_to<Code>(), 8, 8));
      c[kSpansPerSlice - 1].mac(x.tile[s + 2], aie::transpose(second.cast_to<Code>(), 8, 8));
    }
    WideSum total(load<float, 64>(sums + 256 * j));
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half) {
      const IntTile zero = IRON_ZEROS ? times_flat(x, half, load<Code, 64>(zero_points[j])) : zeros[half];
      total = add_short(total, difference(c[half].to_accum(), zero), x_scales, x_sums[half],
                        factors[half] + 16 * j);
    }
    store(sums + 256 * j, total.to_vector<float>());
  }
}

} // namespace

extern "C" void IRON_TAGGED(int8_band)(Input x, Input w, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Record::Room room;
  const Record record(w, state, room);
  alignas(64) uint8_t x_scales[kSlices][kBandRows * 2];
  store(x_scales[0], scales_by_slice(x, kPitch));
  IRON_NO_UNROLL
  for (unsigned slice = 0; slice < record.slices; ++slice)
    add_slice(load_rows(x + slice * kSlice, kPitch), along_rows(x_scales[slice]), record, slice, sums);
  state.next_part();
}
