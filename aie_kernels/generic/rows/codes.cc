// The second pass of quantizing by rows. With IRON_RECORDS the codes and the row's scale go into the matmuls'
// records; else the codes are the result.
#include <iron/encode.h>
#include <iron/row_scales.h>

using namespace iron;
using namespace iron::rows;

namespace {

IRON_INLINE unsigned codes_at(unsigned value) {
  return value + (IRON_RECORDS ? value / kRecordValues * (kRecordBytes - kRecordValues) : 0);
}

IRON_INLINE void quantize(Input x, Output codes, unsigned first, unsigned vectors, int32_t scale,
                          int32_t factor) {
  const Limbs<2> inverse = spread(factor);
  const auto to_code = [&](const auto &value) IRON_ALWAYS {
    return round_to_units<power_of_two(23) | 0x40>(product<1>(value, inverse));
  };
  if (IRON_X == kF16 || move_for(scale)) {
    const Bits delta = aie::broadcast<int16_t, kLanes>(move_for(scale));
    IRON_PIPELINE_REPEATING (i, vectors) {
      const auto d = rescale<IRON_X, true>(x + i * vector_bytes(IRON_X), delta);
      const Bits code = to_code(split<2>(d.magnitude));
      const Bits with_its_sign = aie::select(code, aie::sub(i16(0), code), aie::lt(d.sign, i16(0)));
      store(codes + codes_at(first + i * kLanes), with_its_sign.pack());
    }
    return;
  }
  IRON_PIPELINE_REPEATING (i, vectors)
    store(codes + codes_at(first + i * kLanes),
          to_code(load_value<IRON_X>(x + i * vector_bytes(IRON_X))).pack());
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  const Places at = job.at;
  uint8_t *codes = work + (IRON_RECORDS ? at.records : at.y);
  for_each_segment(job, [&](const Segment &s) IRON_ALWAYS {
    const int32_t scale = table(work, at.first)[s.row];
    const unsigned end = s.offset + s.length;
    quantize(work + at.z + bytes_of(IRON_X, s.offset), codes, s.offset, s.length / kLanes, scale,
             table(work, at.second)[s.row]);
    IRON_NO_UNROLL
    for (unsigned i = s.offset; IRON_RECORDS && i < end; i += kRecordValues)
      store(codes + codes_at(i) + kRecordValues, aie::broadcast<int32_t, 8>(scale));
  });
}
