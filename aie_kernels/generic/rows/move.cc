// The rows unit's own kernels: starting a job and a tile, and copying objects in and out of the work area.
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

IRON_INLINE uint8_t *advance(uint8_t *work, int32_t cursor, unsigned bytes) {
  uint32_t &place = job_of(work).cursors[cursor];
  place += bytes;
  return work + place - bytes;
}

template <unsigned Bytes> IRON_INLINE void move(Output to, Input from) {
  IRON_PIPELINE (i, Bytes / 128)
    copy<128>(to + 128 * i, from + 128 * i);
}

} // namespace

extern "C" void rows_begin(Input command, Output work) { copy<kJobBytes>(work, command); }

extern "C" void rows_next(Output work, int32_t number) {
  Job &job = job_of(work);
  Pass &pass = job.passes[number];
  job.cursors[kA] = kJobBytes; // a comes first
  job.cursors[kB] = job.at.b;
  job.cursors[kOut] = pass.out;
  job.cursors[kRecords] = job.at.records;
  if (!pass.a_objects) // It takes the tile that was just scanned.
    return;
  job.count = pass.left < job.tile ? pass.left : job.tile;
  job.width = pass.width;
  job.row = job.next_row;
  job.column = job.next_column;
  pass.left -= job.count;
  const uint32_t column = job.column + pass.tile_rest, wraps = column >= pass.width, last = pass.left == 0;
  job.next_row = last ? 0 : job.row + pass.tile_rows + wraps;
  job.next_column = last ? 0 : column - (wraps ? pass.width : 0);
}

extern "C" void rows_take(Input object, Output work, int32_t cursor) {
  move<kObjectBytes>(advance(work, cursor, kObjectBytes), object);
}

extern "C" void rows_give(Output work, Output object) {
  move<kObjectBytes>(object, advance(work, kOut, kObjectBytes));
}

extern "C" void rows_give_records(Output work, Output object, int32_t cursor) {
  move<4 * kRecordBytes>(object, advance(work, cursor, 4 * kRecordBytes));
}
