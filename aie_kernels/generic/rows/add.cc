// a + b, each bf16, f16 or f32, as f32 or bf16. Without IRON_B it only converts a.
#include <iron/encode.h>
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

IRON_INLINE void add_values(Input a, Input b, Output sum, unsigned count) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, padded_vectors(count)) {
    Sum value = load_sum<IRON_A>(a);
#ifdef IRON_B
    value = aie::add(value, load_sum<IRON_B>(b));
    b += vector_bytes(IRON_B);
#endif
    store_sum<IRON_Y>(sum, value);
    a += vector_bytes(IRON_A), sum += vector_bytes(IRON_Y);
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  add_values(work + job.at.a, work + job.at.b, work + job.at.sum, job.count);
}
