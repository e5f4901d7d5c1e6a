// Keeps one object of bf16, f16 or f32 values for the whole job, as limbs.
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

constexpr unsigned kValues = kObjectBytes / bytes_of(IRON_X, 1);

IRON_INLINE void hold(Input x, Output high, Output low) {
  IRON_PIPELINE (i, kValues / kLanes) {
    const auto value = load_value<IRON_X>(x + i * vector_bytes(IRON_X));
    store_halves(high + 64 * i, as_bits(value.limb[0]));
    if constexpr (IRON_X != kBf16)
      store_halves(low + 64 * i, as_bits(value.limb[short_limbs(IRON_X) - 1]));
  }
}

} // namespace

extern "C" void IRON_NAME(Input object, Output work) {
  const Modes modes;
  Job &job = job_of(work);
  uint8_t *high = work + job.at.held + job.cursors[kHeld];
  job.cursors[kHeld] += 2 * kValues;
  hold(object, high, high + job.at.lo);
}
