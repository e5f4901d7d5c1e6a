// A band of 8 rows of 256 bf16 values, as bfp16 tiles [row][k] for the GEMM of AIE2P.
#include <iron/bfp.h>
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

constexpr unsigned kPitch = 2 * kRecordValues;

struct HalfTiles {
  Bits of[4];
};

// Thirty-two values of four rows, as four halves of tiles, in the order in which the GEMM takes them.
IRON_INLINE HalfTiles four_rows(const uint8_t *x) {
  const auto row = [=](unsigned i) IRON_ALWAYS { return load<int16_t>(x + i * kPitch); };
  const auto [upper_even, upper_odd] = aie::interleave_unzip(row(0), row(1), 8);
  const auto [lower_even, lower_odd] = aie::interleave_unzip(row(2), row(3), 8);
  const auto [first, third] = aie::interleave_unzip(upper_even, lower_even, 8);
  const auto [second, fourth] = aie::interleave_unzip(upper_odd, lower_odd, 8);
  return {first, third, second, fourth};
}

IRON_INLINE void convert(Input x, Output blocks) {
  BfpWriter out(as_bfp(blocks));
  IRON_PIPELINE (slice, kRecordValues / kLanes) {
    const HalfTiles upper = four_rows(x + 64 * slice), lower = four_rows(x + 64 * slice + 4 * kPitch);
    IRON_UNROLL
    for (unsigned s = 0; s < 4; ++s)
      push_bf16(out, aie::concat(upper.of[s], lower.of[s]));
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  convert(work + job.at.z, work + job.at.records);
}
