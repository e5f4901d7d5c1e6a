// The scan of quantizing by rows. The first table gets each row's scale, amax / 127, and the second the f32
// that its values are multiplied by.
#include <iron/row_scales.h>

using namespace iron;
using namespace iron::rows;

namespace {

// Magnitudes compare as their bits do.
IRON_INLINE int32_t largest(Input x, unsigned count) {
  auto peak = aie::zeros<Word<IRON_X>, kLanes>();
  IRON_PIPELINE_REPEATING (i, count / kLanes)
    peak = aie::max(peak,
                    aie::bit_and(kMagnitudeBits<IRON_X>, load<Word<IRON_X>>(x + i * vector_bytes(IRON_X))));
  return aie::reduce_max(peak);
}

IRON_INLINE int32_t f32_bits(int32_t magnitude) {
  if constexpr (IRON_X == kF16) {
    const Decoded d = decode_f16(aie::broadcast<int16_t, kLanes>(i16(magnitude)));
    return d.high[0] << 16 | uint16_t(d.low[0]);
  }
  return magnitude << (32 - bits_of(IRON_X));
}

// The chip has no vector divide. This is a library call, twice a row.
IRON_INLINE int32_t quotient(int32_t a, int32_t b) {
  return __builtin_bit_cast(int32_t, __builtin_bit_cast(float, a) / __builtin_bit_cast(float, b));
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  Job &job = job_of(work);
  for_each_segment(job, [&](const Segment &s) IRON_ALWAYS {
    const int32_t here = largest(work + job.at.z + bytes_of(IRON_X, s.offset), s.length);
    job.carried[0] = s.column && here < job.carried[0] ? job.carried[0] : here;
    if (!s.ends_row)
      return;
    const int32_t peak = f32_bits(job.carried[0]);
    const bool finite = peak < kInfinity << 16;
    const int32_t exact = finite ? quotient(peak, __builtin_bit_cast(int32_t, 127.0f)) : peak;
    const int32_t scale = exact < 0x800000 ? 0x800000 : exact;
    table(work, job.at.first)[s.row] = scale;
    table(work, job.at.second)[s.row] =
        finite && peak ? quotient(kOne << 16, scale + move_for(scale) * 0x10000) : 0;
  });
}
