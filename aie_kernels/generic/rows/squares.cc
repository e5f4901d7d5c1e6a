// RMSNorm's scan: each row's mean square plus epsilon, as m * 4^e. The first table gets m, an f32 in [1, 4),
// and the second e. The constants are 1 / width and epsilon, each as a Wide.
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

// mantissa * 2^(exponent - 23), for sums that are beyond the range of an f32. The mantissa has 24 bits.
struct Wide {
  int32_t mantissa, exponent;
};

constexpr int32_t kFar = 1000; // the exponent of what is not finite; zero has its negative

// For a mantissa that may have one bit too many.
IRON_INLINE Wide normalized(uint32_t mantissa, int32_t exponent) {
  const uint32_t carry = mantissa >> 24;
  return {int32_t(mantissa >> carry), exponent + int32_t(carry)};
}

IRON_INLINE Wide plus(Wide a, Wide b) {
  const int32_t top = a.exponent < b.exponent ? b.exponent : a.exponent;
  const auto aligned = [=](Wide w) IRON_ALWAYS {
    return w.mantissa >> (top - w.exponent < 31 ? top - w.exponent : 31);
  };
  return normalized(aligned(a) + aligned(b), top);
}

IRON_INLINE Wide times(Wide a, Wide b) {
  return normalized(uint32_t(a.mantissa >> 8) * uint32_t(b.mantissa >> 8) >> 7, a.exponent + b.exponent);
}

// The bits of an f32.
IRON_INLINE uint32_t sum_of_squares(Input x, unsigned count) {
  Sum large = aie::zeros<accfloat, kLanes>(), small = large;
  for_any_turns(count / IRON_LANES, [&](unsigned i) IRON_ALWAYS {
    const auto value = load_value<IRON_X, IRON_LANES>(x + bytes_of(IRON_X, i * IRON_LANES));
    large = aie::mac(large, value.limb[0], value.limb[0]);
    if constexpr (IRON_X != kBf16)
      small = aie::mac(small, value.limb[0], value.limb[short_limbs(IRON_X) - 1]);
  });
  if constexpr (IRON_X != kBf16)
    large = aie::add(large, aie::add(small, small));
  return __builtin_bit_cast(uint32_t, aie::reduce_add(large.to_vector<float>().extract<IRON_LANES>(0)));
}

// If the squares are near either end of f32's range, they are summed again from values moved to its middle.
IRON_INLINE Wide wide_sum_of_squares(uint8_t *x, unsigned count) {
  for (int32_t shift = 0;;) {
    const uint32_t bits = sum_of_squares(x, count);
    const int32_t exponent = int32_t(bits >> 23 & 255) - 127;
    if (IRON_X == kF16 || shift || (-60 <= exponent && exponent < 120))
      return {bits ? int32_t(bits & 0x7fffff) | 0x800000 : 0, !bits             ? -kFar
                                                              : exponent == 128 ? kFar
                                                                                : exponent - 2 * shift};
    shift = exponent < 0 ? 80 : -80;
    shift_exponents<IRON_X, IRON_LANES>(x, count, shift);
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  Job &job = job_of(work);
  const Wide share{job.constants[0], job.constants[1]}, epsilon{job.constants[2], job.constants[3]};
  uint8_t *x = work + job.at.x;
  int32_t *mantissas = table(work, job.at.first), *exponents = table(work, job.at.second);
  for_each_segment(job, [&](const Segment &s) IRON_ALWAYS {
    Wide sum = wide_sum_of_squares(x + bytes_of(IRON_X, s.offset), s.length);
    if (s.column)
      sum = plus(sum, {job.carried[0], job.carried[1]});
    if (!s.ends_row) {
      job.carried[0] = sum.mantissa;
      job.carried[1] = sum.exponent;
      return;
    }
    const Wide mean = plus(times(sum, share), epsilon);
    mantissas[s.row] = (mean.mantissa & 0x7fffff) | (127 + (mean.exponent & 1)) << 23;
    exponents[s.row] = mean.exponent >> 1;
  });
}
