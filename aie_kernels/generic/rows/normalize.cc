// RMSNorm's second pass: x * r * 2^-e * weight, with r from the first table and e from the second.
#include <iron/rows.h>
#include <iron/wide.h>

using namespace iron;
using namespace iron::rows;

namespace {

IRON_INLINE void normalize(Input x, Input weight, unsigned lo, Output y, unsigned count, int32_t factor) {
  const Limbs<2> inverse = spread(factor);
  IRON_PIPELINE_REPEATING (turn, count / IRON_LANES) {
    const unsigned i = turn * IRON_LANES;
    const uint8_t *from = x + bytes_of(IRON_X, i);
    const Bf16 unit = narrow(IRON_X == kBf16 ? product<1>(load_value<kBf16, IRON_LANES>(from), inverse)
                                             : wide::times(load_sum<IRON_X, IRON_LANES>(from), inverse));
    store_some<IRON_LANES>(y + 2 * i, scaled(unit, load_held<IRON_LIMBS, IRON_LANES>(weight + 2 * i, lo)));
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  const Places at = job.at;
  for_each_segment(job, [&](const Segment &s) IRON_ALWAYS {
    uint8_t *x = work + at.x + bytes_of(IRON_X, s.offset);
    const int32_t exponent = table(work, at.second)[s.row];
    // Far from one, the factor's second limb would flush or its first overflow, so x takes a part of it.
    const int32_t shift = IRON_X == kF16 ? 0 : exponent > 100 ? -32 : exponent < -60 ? 64 : 0;
    if (shift)
      shift_exponents<IRON_X, IRON_LANES>(x, x, s.length, shift);
    const bool defined = -200 < exponent && exponent < 200;
    const int32_t factor =
        defined ? table(work, at.first)[s.row] - (exponent + shift) * 0x800000 : kNan << 16;
    normalize(x, work + at.held + 2 * s.column, at.lo, work + at.y + 2 * s.offset, s.length, factor);
  });
}
