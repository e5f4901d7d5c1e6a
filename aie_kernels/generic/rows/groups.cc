// bf16, f16 or f32 to int8, with a bf16 scale for each 32 values. With IRON_RECORDS they go into the matmuls'
// records; else the codes are the result, and the scales pile up in the first table.
#include <iron/elementary.h>
#include <iron/maxima.h>
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

constexpr unsigned kBatch = kLanes * kLanes, kGroups = kRecordValues / kLanes;

// A magnitude rounded up to bf16. What is finite stays so, and NaN stays NaN.
template <Format F> IRON_INLINE Bits ceiling(const Decoded &d) {
  if constexpr (F == kBf16)
    return d.high;
  const Bits size = sticky<F>(d),
             inexact = aie::min(d.low.cast_to<uint16_t>(), uint16_t(1)).cast_to<int16_t>();
  return aie::select(aie::min(aie::add(d.high, inexact), i16(kInfinity - 1)), size, is_special(size));
}

IRON_INLINE Bits peaks_of(const uint8_t *x) {
  const Bits peaks = block_maxima<vector_bytes(IRON_X)>(x, [](const uint8_t *from) IRON_ALWAYS {
    return IRON_X == kF16 ? aie::bit_and(kMagnitude, load<int16_t>(from))
                          : ceiling<IRON_X>(decode<IRON_X>(from));
  });
  return IRON_X == kF16 ? ceiling<kF16>(decode_f16(peaks)) : peaks;
}

// Mantissa and exponent are taken apart, here and below, so that no limb flushes.
IRON_INLINE Bf16 mantissa_of(const Bits &v) { return as_bf16(aie::bit_or(kOne, aie::bit_and(i16(0x7f), v))); }
IRON_INLINE Bits exponent_of(const Bits &v) { return aie::sub(aie::bit_and(kInfinity, v), kOne); }

IRON_INLINE Bits scales_of(const Bits &peaks) {
  // 1 / 127 is (1 + 2^-7) (2^-7 + 2^-21), to 28 bits.
  const Limbs<2> share{constant<power_of_two(-7) + 1>(), constant<power_of_two(-21) + 1>()};
  const Bits scales = aie::add(as_bits(scaled(mantissa_of(peaks), share)), exponent_of(peaks));
  return aie::select(aie::max(scales, i16(0x80)), peaks, is_special(peaks));
}

// Multiplies by 2^k / scale, and then rounds to units of 2^k. k is 0 unless the scale is huge.
struct Divisors {
  Table high, low, magic;

  IRON_INLINE explicit Divisors(const Bits &scales) {
    const Bf16 m = mantissa_of(scales), first = narrow(reciprocal(Sum(m)));
    const Bf16 error = narrow(aie::msc(one(), m, first));
    const Bits exponent = exponent_of(scales), k = aie::max(aie::sub(exponent, i16(64 << 7)), i16(0));
    const Bf16 leading = as_bf16(aie::add(as_bits(first), aie::sub(k, exponent)));
    high.set(as_bits(leading));
    low.set(as_bits(narrow(aie::mul(leading, narrow(aie::mac(Sum(error), error, error))))));
    magic.set(aie::add(k, i16(power_of_two(23) | 0x40)));
  }
};

IRON_INLINE unsigned codes_at(unsigned group) {
  return kLanes * group + (IRON_RECORDS ? group / kGroups * (kRecordBytes - kRecordValues) : 0);
}

IRON_INLINE void quantize(Input x, Output codes, unsigned groups, const Bits &scales) {
  const Divisors divisors(scales);
  IRON_PIPELINE_AT_LEAST (kLeastTurns, g, groups) {
    const Limbs<2> inverse{as_bf16(divisors.high[g]), as_bf16(divisors.low[g])};
    const Sum steps = product<1>(load_value<IRON_X, kLanes, IRON_X == kF32>(x), inverse);
    const Sum rounded = aie::add(steps, Sum(as_bf16(divisors.magic[g])));
    store(codes + codes_at(g), aie::filter_even(rounded.to_vector<float>().cast_to<int16_t>(), 1).pack());
    x += vector_bytes(IRON_X);
  }
  if (const auto special = is_special(scales); !special.empty()) {
    IRON_NO_UNROLL
    for (unsigned g = 0; g < groups; ++g)
      if (special.test(g))
        store(codes + codes_at(g), aie::zeros<int32_t, 8>());
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  Job &job = job_of(work);
  const uint8_t *x = work + job.at.z;
  uint8_t *codes = work + (IRON_RECORDS ? job.at.records : job.at.y);
  IRON_NO_UNROLL
  for (int left = job.count; left > 0;
       left -= kBatch, x += bytes_of(IRON_X, kBatch), codes += codes_at(kLanes)) {
    const Bits scales = scales_of(peaks_of(x));
    const auto wide = Sum(as_bf16(scales)).to_vector<float>();
    if constexpr (IRON_RECORDS) {
      IRON_UNROLL
      for (unsigned i = 0; i < 4; ++i)
        store(codes + i * kRecordBytes + kRecordValues, wide.extract<kGroups>(i));
    } else {
      store(work + job.at.first + job.cursors[kHeld], wide);
      job.cursors[kHeld] += 4 * kLanes;
    }
    quantize(x, codes, padded_vectors(at_most(left, kBatch)), scales);
  }
}
