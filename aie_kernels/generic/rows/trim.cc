// Zeroes what was read after each row, up to a multiple of 32 values. The constant is the row's real length.
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

extern "C" void IRON_NAME(Output work) {
  const Job &job = job_of(work);
  const unsigned rest = unsigned(job.constants[0]) % kLanes, last = job.constants[0] - rest;
  for_each_segment(job, [&](const Segment &s) IRON_ALWAYS {
    if (last - s.column < s.length) {
      uint8_t *x = work + job.at.x + bytes_of(IRON_X, s.offset + last - s.column);
      store(x, aie::select(Word<IRON_X>(0), load<Word<IRON_X>>(x), first_lanes(rest)));
    }
  });
}
