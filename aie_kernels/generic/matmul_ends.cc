// How every matmul starts and ends a tile of channels: clearing the sums, and then scales, bias and the
// output type. The sums are IRON_SUMS (f32, or int32 with channel scales still to apply).
#include <iron/encode.h>
#include <iron/limbs.h>
#include <iron/matmul.h>

using namespace iron;

namespace {

// A GEMM's header has each row's scale four times, and a GEMV's has its one scale 16 times.
constexpr unsigned kHeaderBytes = 64 + IRON_ROW_SCALES * (IRON_GEMM ? kGemmRows * 16 : 64);

using Floats = aie::vector<float, kLanes>;

IRON_INLINE Sum times(const Sum &v, const Floats &scale) {
  return product(split<3>(v), split<3>(Sum(scale)));
}

// Each of `channel` and `row` gives the f32 values of the lanes, from an offset in the side buffer.
template <Format Out, class Channel, class Row>
IRON_INLINE void finish(const uint8_t *sums, Channel channel, Row row, uint8_t *y) {
  if constexpr (Out == kInt32) {
    copy<128>(y, sums);
  } else {
    Sum v = IRON_SUMS == kInt32
                ? times(Sum(aie::to_float<float>(load<int32_t>(sums))), channel(kChannelScalesAt))
                : Sum(load<float>(sums));
    if constexpr (IRON_ROW_SCALES)
      v = times(v, row(kRowScalesAt));
    store_sum<Out>(y, aie::add(v, Sum(channel(kBiasAt))));
  }
}

} // namespace

#if IRON_GEMM || IRON_ROW_SCALES
extern "C" void matmul_begin(Input header, Output sums, Output side) {
  copy<kHeaderBytes>(side + kLiveRowsAt, header);
#else
extern "C" void matmul_begin(Output sums, Output side) {
#endif
  clear<(IRON_GEMM ? kGemmRows : 1) * kLanes * 4>(sums);
  clear<kTrailerBytes>(side);
}

extern "C" void matmul_trailer(Input w, Output side) { copy<kTrailerBytes>(side, w); }

extern "C" void matmul_finish(Input sums, Input side, Output y, int32_t block) {
  const Modes modes;
#if IRON_GEMM
  sums += block * kBlockSumsBytes;
  // A vector is half a tile: four rows of eight channels.
  const unsigned vectors = live_bands(side, block) * 2 * kTilesPerBand;
  IRON_NO_UNROLL
  for (unsigned v = 0; v < vectors; ++v, sums += 128, y += vector_bytes(IRON_OUTPUT)) {
    const unsigned first_channel = v / 2 % kTilesPerBand * 8;
    const unsigned first_row = block * kBlockRows + v / (2 * kTilesPerBand) * kBandRows + v % 2 * 4;
    const auto channel = [=](unsigned at) IRON_ALWAYS {
      return load<float, 8>(side + at + 4 * first_channel).grow_replicate<kLanes>();
    };
    const auto row = [=](unsigned at) IRON_ALWAYS {
      const auto scales = load<float, 16>(side + at + 16 * first_row);
      const auto [upper, lower] = aie::interleave_zip(scales, scales, 1);
      return aie::concat(upper, lower);
    };
    finish<IRON_OUTPUT>(sums, channel, row, y);
  }
#else
  const auto channel = [=](unsigned at) IRON_ALWAYS { return load<float>(side + at); };
  const auto row = [=](unsigned at)
                       IRON_ALWAYS { return load<float, 16>(side + at).grow_replicate<kLanes>(); };
  finish<IRON_OUTPUT>(sums, channel, row, y);
#endif
}
