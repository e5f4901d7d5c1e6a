// A band of 8 rows of 256 bf16 values, as bfp16 tiles [row][k] for the GEMM of AIE2P.
#include <iron/bfp.h>
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

constexpr unsigned kPitch = 2 * kRecordValues;
constexpr unsigned kRoundRows = 64; // The blocks of so many fill whole objects, and leave together.

IRON_INLINE void convert(Input x, Output blocks) {
  BfpWriter out(as_bfp(blocks));
  IRON_PIPELINE (slice, kRecordValues / kLanes) {
    const auto tiles = four_tiles(x + 64 * slice, kPitch);
    IRON_UNROLL
    for (unsigned s = 0; s < 4; ++s) // in the order in which the GEMM takes them
      push_bf16(out, tiles.of[s % 2 * 2 + s / 2]);
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  convert(work + job.at.z, work + job.at.records + job.row % kRoundRows * kRecordBytes);
}
