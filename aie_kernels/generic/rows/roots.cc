// Between RMSNorm's passes: each value of the first table becomes its reciprocal square root.
#include <iron/elementary.h>
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  uint8_t *values = work + job.at.first;
  IRON_NO_UNROLL
  for (unsigned i = 0, rows = job.rows; i < rows; i += kLanes, values += 4 * kLanes)
    store(values, rsqrt(Sum(load<float>(values))).to_vector<float>());
}
