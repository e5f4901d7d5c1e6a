// What `sim` is given: a design's memories, DMAs and runtime sequence. tables.py mirrors these structs.
#pragma once

#include "caller.h"

namespace iron_host {

constexpr int64_t kShim = -1; // in place of an end: the shim has no memory, and streams from or to DRAM

// `depth` objects in a core or a memory tile, with the ends that fill them and the ends that empty them.
struct Ring {
  const char *name;
  int64_t nbytes, depth;
  Span<int64_t> writers, readers;
};

// Goes round a ring. At a link it takes only its own part of each object, from `offset`, or all of it as a
// `batch` of smaller ones.
struct End {
  int64_t ring, offset, batch;
};

// The DMAs of a fifo move an object once every consumer has room for it.
struct Fifo {
  const char *name;
  int64_t nbytes;
  int64_t shim_column;
  int64_t source;
  Span<int64_t> sinks;
};

struct SimCore {
  const Program *program;
  Span<int64_t> ends; // one for each of its ports
  int64_t first_tally;
};

struct Network {
  Span<Ring> rings;
  Span<End> ends;
  Span<Fifo> fifos;
  Span<SimCore> cores;
};

struct Step {
  enum Code : int64_t { kTransfer, kWait } code;
  int64_t fifo, argument, offset, length, bd, token;
  int64_t counts[3], strides[3]; // innermost first

  int64_t nbytes() const { return length * counts[0] * counts[1] * counts[2]; }

  // Where the transfer is in its host buffer, after so many bytes.
  int64_t address(int64_t moved) const {
    int64_t at = offset + moved % length, run = moved / length;
    for (int i = 0; i < 3; run /= counts[i++])
      at += run % counts[i] * strides[i];
    return at;
  }
};

struct SimSequence {
  const Network *network;
  Span<Argument> arguments;
  Span<Step> steps;
};

// Of one kernel on one core.
struct Tally {
  uint64_t calls, cycles, slots[kSlotCount];
};

// The caller provides the arrays, zeroed.
struct Report {
  Tally *tallies;
  int64_t *objects; // that each end has passed on
  char *message;
  int64_t message_size;
  int64_t dram_read, dram_written;
};

} // namespace iron_host
