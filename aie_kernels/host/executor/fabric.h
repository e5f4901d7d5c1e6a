// The memories and DMAs of `sim`: all that moves data between DRAM and the cores.
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include "hazards.h"

namespace iron_host {

// Adds to the report's message.
__attribute__((format(printf, 2, 3))) inline void say(Report &report, const char *format, ...) {
  const size_t used = strlen(report.message);
  va_list values;
  va_start(values, format);
  vsnprintf(report.message + used, report.message_size - used, format, values);
  va_end(values);
}

// Aligned blocks of junk, each between guard bytes.
class Memory {
public:
  // A NaN as fp16, bf16 and f32, and a huge number as an integer.
  static constexpr int32_t kJunk = 0x7fff7fff;

  static int64_t footprint(int64_t nbytes) {
    return __builtin_align_up(nbytes, kCacheLine) + 2 * kGuardBytes;
  }

  static void spoil(char *block, int64_t nbytes) {
    for (int64_t i = 0; i < nbytes; ++i)
      block[i] = kJunk >> i % 2 * 8;
  }

  static bool written_before(const char *block) { return !is_guard(block - kGuardBytes); }
  static bool written_after(const char *block, int64_t nbytes) { return !is_guard(block + nbytes); }

  explicit Memory(int64_t nbytes) : bytes_(nbytes + 2 * kMargin) {}
  explicit operator bool() const { return bool(bytes_); }

  char *allocate(int64_t nbytes) {
    char *start = bytes_.data() + used_;
    used_ += footprint(nbytes);
    memset(start, kGuard, footprint(nbytes));
    spoil(start + kGuardBytes, nbytes);
    return start + kGuardBytes;
  }

private:
  static constexpr int64_t kGuardBytes = 128;
  static constexpr int64_t kMargin = 64 << 10; // keeps a long overrun off the heap until it is reported
  static constexpr char kGuard = 0x5a;

  static bool is_guard(const char *bytes) {
    return bytes[0] == kGuard && memcmp(bytes, bytes + 1, kGuardBytes - 1) == 0;
  }

  Array<char> bytes_;
  int64_t used_ = kMargin;
};

class Fabric {
public:
  static int64_t footprint(const Network &network) {
    int64_t nbytes = 0;
    for (const Ring &ring : network.rings)
      nbytes += ring.depth * Memory::footprint(ring.nbytes);
    return nbytes;
  }

  Fabric(const SimSequence &sequence, const HostBuffers &host, Report &report)
      : network_(*sequence.network), steps_(sequence.steps), host_(host), report_(report),
        storage_(network_.rings.size), queues_(network_.fifos.size), hazards_(sequence.arguments, host) {}

  explicit operator bool() const { return storage_ && queues_ && hazards_; }

  void allocate(Memory &memory) {
    for (int64_t i = 0; i < network_.rings.size; ++i) {
      storage_[i] = memory.allocate(network_.rings[i].nbytes);
      for (int64_t object = 1; object < network_.rings[i].depth; ++object)
        memory.allocate(network_.rings[i].nbytes);
    }
  }

  bool can_read(int64_t end) const { return passed(end) < slowest(ring_of(end).writers); }
  bool can_write(int64_t end) const {
    return passed(end) < slowest(ring_of(end).readers) + ring_of(end).depth;
  }
  void advance(int64_t end) { ++report_.objects[end]; }

  char *object(int64_t end) const {
    const Ring &ring = ring_of(end);
    const End &part = network_.ends[end];
    const int64_t offset = part.offset + report_.objects[end] % part.batch * (ring.nbytes / part.batch);
    return storage_[part.ring] + passed(end) % ring.depth * Memory::footprint(ring.nbytes) + offset;
  }

  // False, with a message, if the shim would lose this transfer or corrupt an earlier one.
  bool enqueue(const Step &transfer) {
    const Fifo &fifo = network_.fifos[transfer.fifo];
    Queue &queue = queues_[transfer.fifo];
    if (queue.size == kQueueDepth) {
      say(report_, "shim tile (%ld, 0) cannot queue more than %d transfers of fifo %s", fifo.shim_column,
          kQueueDepth, fifo.name);
      return false;
    }
    for (int64_t other = 0; other < network_.fifos.size; ++other)
      for (int i = 0; i < queues_[other].size; ++i)
        if (network_.fifos[other].shim_column == fifo.shim_column &&
            queues_[other].steps[i]->bd == transfer.bd) {
          say(report_, "shim tile (%ld, 0) reuses buffer descriptor %ld while fifo %s still needs it",
              fifo.shim_column, transfer.bd, network_.fifos[other].name);
          return false;
        }
    int64_t byte;
    if (const char *fault = hazards_.queued(transfer, fifo.source != kShim, byte)) {
      say(report_, "fifo %s %s, at byte %ld of host buffer %ld", fifo.name, fault, byte, transfer.argument);
      return false;
    }
    queue.steps[queue.size++] = &transfer;
    return true;
  }

  bool take_token(int64_t fifo) {
    Queue &queue = queues_[fifo];
    if (queue.tokens == 0)
      return false;
    --queue.tokens;
    // It vouches for the writes up to the oldest one with a token.
    for (bool found = network_.fifos[fifo].source == kShim; !found;)
      if (const Step &step = steps_[queue.awaited++]; step.code == Step::kTransfer && step.fifo == fifo) {
        hazards_.retired(step, true);
        found = step.token;
      }
    return true;
  }

  // Every DMA moves what it can. False if none could.
  bool move() {
    bool moved = false;
    for (int64_t i = 0; i < network_.fifos.size; ++i)
      while (move_object(network_.fifos[i], queues_[i]))
        moved = true;
    return moved;
  }

  // These two add a line to the message for each finding, and say whether there was any.
  bool report_transfers(bool drains_only) const {
    bool found = false;
    for (int64_t i = 0; i < network_.fifos.size; ++i) {
      const Fifo &fifo = network_.fifos[i];
      const Queue &queue = queues_[i];
      if (queue.size == 0 || (drains_only && fifo.source == kShim))
        continue;
      say(report_, "\n  shim tile (%ld, 0) waits to %s fifo %s, after %ld of %ld bytes", fifo.shim_column,
          fifo.source == kShim ? "fill" : "drain", fifo.name, queue.moved, queue.steps[0]->nbytes());
      found = true;
    }
    return found;
  }

  bool report_leftovers() const {
    bool found = report_transfers(false);
    for (const Ring &ring : network_.rings) {
      int64_t written = 0;
      for (const int64_t writer : ring.writers)
        written = most(written, passed(writer));
      if (const int64_t left = written - slowest(ring.readers); left > 0) {
        say(report_, "\n  %s still holds %ld object(s)", ring.name, left);
        found = true;
      }
    }
    for (int64_t i = 0; i < network_.fifos.size; ++i)
      if (queues_[i].tokens) {
        say(report_, "\n  a token of fifo %s was never awaited", network_.fifos[i].name);
        found = true;
      }
    return found;
  }

private:
  static constexpr int kQueueDepth = 4;

  // Of one shim DMA channel.
  struct Queue {
    const Step *steps[kQueueDepth];
    int size;
    int64_t moved; // bytes of the first transfer
    int64_t begun; // bytes of the current object
    int64_t tokens;
    int64_t awaited; // steps of the sequence, up to the last write that is known to be over
  };

  const Ring &ring_of(int64_t end) const { return network_.rings[network_.ends[end].ring]; }
  int64_t passed(int64_t end) const { return report_.objects[end] / network_.ends[end].batch; }

  int64_t slowest(Span<int64_t> ends) const {
    int64_t objects = INT64_MAX;
    for (const int64_t end : ends)
      objects = least(objects, passed(end));
    return objects;
  }

  bool move_object(const Fifo &fifo, Queue &queue) {
    if (fifo.source == kShim ? queue.size == 0 : !can_read(fifo.source))
      return false;
    for (const int64_t sink : fifo.sinks)
      if (sink == kShim ? queue.size == 0 : !can_write(sink))
        return false;

    if (queue.size) {
      while (queue.size && queue.begun < fifo.nbytes)
        move_run(fifo, queue);
      if (queue.begun < fifo.nbytes)
        return true;
      queue.begun = 0;
    }
    for (const int64_t sink : fifo.sinks) {
      if (sink != kShim && fifo.source != kShim)
        memcpy(object(sink), object(fifo.source), fifo.nbytes);
      if (sink != kShim)
        advance(sink);
    }
    if (fifo.source != kShim)
      advance(fifo.source);
    return true;
  }

  // Between DRAM and the current object, as far as both are contiguous. Padding reads as zeros.
  void move_run(const Fifo &fifo, Queue &queue) {
    const Step &transfer = *queue.steps[0];
    const bool reads = fifo.source == kShim;
    const int64_t offset = transfer.address(queue.moved);
    const int64_t nbytes = least(transfer.length - queue.moved % transfer.length, fifo.nbytes - queue.begun);
    const int64_t present = host_.present(transfer.argument, offset, nbytes);
    char *dram = host_.data(transfer.argument) + (present ? offset : 0);
    for (const int64_t sink : fifo.sinks) {
      if (reads) {
        memcpy(object(sink) + queue.begun, dram, present);
        memset(object(sink) + queue.begun + present, 0, nbytes - present);
      } else {
        memcpy(dram, object(fifo.source) + queue.begun, present);
      }
    }
    (reads ? report_.dram_read : report_.dram_written) += nbytes;
    queue.begun += nbytes;
    if ((queue.moved += nbytes) == transfer.nbytes()) {
      if (reads)
        hazards_.retired(transfer, false);
      queue.tokens += transfer.token;
      queue.moved = 0;
      memmove(queue.steps, queue.steps + 1, --queue.size * sizeof(Step *));
    }
  }

  const Network &network_;
  Span<Step> steps_;
  const HostBuffers &host_;
  Report &report_;
  Array<char *> storage_;
  Array<Queue> queues_;
  Hazards hazards_;
};

} // namespace iron_host
