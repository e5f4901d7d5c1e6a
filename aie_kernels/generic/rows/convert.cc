// One float format to another, times a factor. The constants are its words.
#include <iron/convert.h>
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Job &job = job_of(work);
  convert<IRON_X, IRON_Y, kLeastTurns>(work + job.at.x, job.constants, work + job.at.y,
                                       padded_vectors(job.count));
}
