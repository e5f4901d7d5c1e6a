// Turns the two halves of the first values of each head. A row is a token, and a tile holds whole heads.
// The constants are the head size, half of the values that turn, and the bytes from the cosines to the sines.
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

constexpr unsigned kStep = step_of(IRON_LANES);

struct Sizes {
  unsigned head, half, sines, lo;
};

// One set of angles serves every head, so they stay in registers.
IRON_INLINE void turn(Input x, Input angles, Output y, unsigned heads, unsigned left, const Sizes &sizes) {
  const auto cos = load_held<IRON_LIMBS, IRON_LANES>(angles, sizes.lo, left);
  const auto sin = load_held<IRON_LIMBS, IRON_LANES>(angles + sizes.sines, sizes.lo, left);
  Limbs<IRON_LIMBS> minus_sin;
  IRON_UNROLL
  for (unsigned i = 0; i < IRON_LIMBS; ++i)
    minus_sin.limb[i] = aie::neg(sin.limb[i]);
  IRON_PIPELINE_REPEATING (head, heads) {
    const unsigned first = head * sizes.head, second = first + sizes.half;
    const auto a = load_value<IRON_X, IRON_LANES>(x + bytes_of(IRON_X, first), left);
    const auto b = load_value<IRON_X, IRON_LANES>(x + bytes_of(IRON_X, second), left);
    store_some<IRON_LANES>(y + 2 * first, narrow(add_product<1>(product<1>(a, cos), b, minus_sin)), left);
    store_some<IRON_LANES>(y + 2 * second, narrow(add_product<1>(product<1>(b, cos), a, sin)), left);
  }
}

IRON_INLINE void keep(Input x, Output y, unsigned heads, unsigned left, unsigned size) {
  IRON_PIPELINE_REPEATING (head, heads) {
    const auto value = load_value<IRON_X, IRON_LANES>(x + bytes_of(IRON_X, head * size), left);
    store_some<IRON_LANES>(y + 2 * head * size, value.limb[0], left);
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  const Places at = job.at;
  const Sizes sizes{unsigned(job.constants[0]), unsigned(job.constants[1]), unsigned(job.constants[2]),
                    at.lo};
  for_each_segment(job, [&](const Segment &s) IRON_ALWAYS {
    const uint8_t *x = work + at.x + bytes_of(IRON_X, s.offset),
                  *angles = work + at.held + 2 * s.row * sizes.half;
    uint8_t *y = work + at.y + 2 * s.offset;
    const unsigned heads = s.length / sizes.head; // a library call, but once for a whole token
    IRON_NO_UNROLL
    for (unsigned i = 0; i < sizes.half; i += kStep)
      turn(x + bytes_of(IRON_X, i), angles + 2 * i, y + 2 * i, heads, sizes.half - i, sizes);
    IRON_NO_UNROLL
    for (unsigned i = 2 * sizes.half; i < sizes.head; i += kStep)
      keep(x + bytes_of(IRON_X, i), y + 2 * i, heads, sizes.head - i, sizes.head);
  });
}
