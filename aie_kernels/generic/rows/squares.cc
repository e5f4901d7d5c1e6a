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
constexpr Wide kZero{0, -kFar};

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

// The sums of each lane go on from tile to tile, so that a row's bits do not depend on where a tile cuts it,
// and thus on the rows before it. They lie where the result goes later.
struct Partial {
  float large[kLanes], small[kLanes];
  Wide before; // of the row's values that the lanes do not hold
};

IRON_INLINE void restart(Partial &partial, Wide before) {
  store(reinterpret_cast<uint8_t *>(partial.large), aie::zeros<float, kLanes>());
  store(reinterpret_cast<uint8_t *>(partial.small), aie::zeros<float, kLanes>());
  partial.before = before;
}

// Adds to the lanes, and gives the bits of their total, an f32.
IRON_INLINE uint32_t add_squares(Input x, unsigned count, Partial &partial) {
  uint8_t *large_at = reinterpret_cast<uint8_t *>(partial.large);
  uint8_t *small_at = reinterpret_cast<uint8_t *>(partial.small);
  Sum large(load<float>(large_at)), small(load<float>(small_at));
  for_any_turns(count / IRON_LANES, [&](unsigned i) IRON_ALWAYS {
    const auto value = load_value<IRON_X, IRON_LANES>(x + bytes_of(IRON_X, i * IRON_LANES));
    large = aie::mac(large, value.limb[0], value.limb[0]);
    if constexpr (IRON_X != kBf16)
      small = aie::mac(small, value.limb[0], value.limb[short_limbs(IRON_X) - 1]);
  });
  store(large_at, large.to_vector<float>());
  if constexpr (IRON_X != kBf16) {
    store(small_at, small.to_vector<float>());
    large = aie::add(large, aie::add(small, small));
  }
  return __builtin_bit_cast(uint32_t, aie::reduce_add(large.to_vector<float>().extract<IRON_LANES>(0)));
}

// Gives the sum of the row's squares up to the end of these values, which is `earlier` without them. If it
// is near either end of f32's range, they are summed again on their own, from `spare` copies moved to its
// middle.
IRON_INLINE Wide sum_of_squares(const uint8_t *x, uint8_t *spare, unsigned count, Partial &partial,
                                Wide earlier) {
  for (int32_t shift = 0;;) {
    const uint32_t bits = add_squares(x, count, partial);
    const int32_t exponent = int32_t(bits >> 23 & 255) - 127;
    if (IRON_X == kF16 || shift || (-60 <= exponent && exponent < 120)) {
      const Wide lanes{int32_t(bits & 0x7fffff) | 0x800000, exponent == 128 ? kFar : exponent - 2 * shift};
      const Wide sum = plus(partial.before, bits ? lanes : kZero);
      if (shift)
        restart(partial, sum);
      return sum;
    }
    shift = exponent < 0 ? 80 : -80;
    shift_exponents<IRON_X, IRON_LANES>(x, spare, count, shift);
    x = spare;
    restart(partial, earlier);
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  Job &job = job_of(work);
  const Wide share{job.constants[0], job.constants[1]}, epsilon{job.constants[2], job.constants[3]};
  uint8_t *x = work + job.at.x, *spare = work + job.at.spare;
  int32_t *mantissas = table(work, job.at.first), *exponents = table(work, job.at.second);
  Partial &partial = *reinterpret_cast<Partial *>(work + job.at.y);
  for_each_segment(job, [&](const Segment &s) IRON_ALWAYS {
    Wide sum{job.carried[0], job.carried[1]};
    if (!s.column)
      restart(partial, sum = kZero);
    const unsigned at = bytes_of(IRON_X, s.offset);
    sum = sum_of_squares(x + at, spare + at, s.length, partial, sum);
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
