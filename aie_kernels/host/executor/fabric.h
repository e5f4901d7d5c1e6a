// The memories and DMAs of `sim`: all that moves data between DRAM and the cores.
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include "network.h"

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

  Fabric(const Network &network, const HostBuffers &host, Report &report)
      : network_(network), host_(host), report_(report), storage_(network.rings.size),
        queues_(network.fifos.size) {}

  explicit operator bool() const { return storage_ && queues_; }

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
    return storage_[part.ring] + passed(end) % ring.depth * Memory::footprint(ring.nbytes) + part.offset;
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
    queue.steps[queue.size++] = &transfer;
    return true;
  }

  bool take_token(int64_t fifo) { return queues_[fifo].tokens > 0 && queues_[fifo].tokens--; }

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
          fifo.source == kShim ? "fill" : "drain", fifo.name, queue.moved,
          queue.steps[0]->length * queue.steps[0]->repeat);
      found = true;
    }
    return found;
  }

  bool report_leftovers() const {
    bool found = report_transfers(false);
    for (const Ring &ring : network_.rings) {
      int64_t most = 0;
      for (const int64_t writer : ring.writers)
        most = passed(writer) > most ? passed(writer) : most;
      if (const int64_t left = most - slowest(ring.readers); left > 0) {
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
    int64_t tokens;
  };

  const Ring &ring_of(int64_t end) const { return network_.rings[network_.ends[end].ring]; }
  int64_t passed(int64_t end) const { return report_.objects[end]; }

  int64_t slowest(Span<int64_t> ends) const {
    int64_t least = INT64_MAX;
    for (const int64_t end : ends)
      least = passed(end) < least ? passed(end) : least;
    return least;
  }

  bool move_object(const Fifo &fifo, Queue &queue) {
    if (fifo.source == kShim ? queue.size == 0 : !can_read(fifo.source))
      return false;
    for (const int64_t sink : fifo.sinks)
      if (sink == kShim ? queue.size == 0 : !can_write(sink))
        return false;

    // At a shim, only the first `present` bytes of the object are in the host buffer.
    char *dram = nullptr;
    int64_t present = 0;
    if (queue.size) {
      const Step &transfer = *queue.steps[0];
      const int64_t offset = transfer.offset + queue.moved % transfer.length;
      present = host_.present(transfer.argument, offset, fifo.nbytes);
      dram = host_.data(transfer.argument) + (present ? offset : 0);
      (fifo.source == kShim ? report_.dram_read : report_.dram_written) += fifo.nbytes;
      if ((queue.moved += fifo.nbytes) >= transfer.length * transfer.repeat) {
        queue.tokens += transfer.token;
        queue.moved = 0;
        memmove(queue.steps, queue.steps + 1, --queue.size * sizeof(Step *));
      }
    }
    for (const int64_t sink : fifo.sinks) {
      if (sink == kShim) {
        memcpy(dram, object(fifo.source), present);
        continue;
      }
      if (fifo.source == kShim) {
        memcpy(object(sink), dram, present);
        memset(object(sink) + present, 0, fifo.nbytes - present);
      } else {
        memcpy(object(sink), object(fifo.source), fifo.nbytes);
      }
      advance(sink);
    }
    if (fifo.source != kShim)
      advance(fifo.source);
    return true;
  }

  const Network &network_;
  const HostBuffers &host_;
  Report &report_;
  Array<char *> storage_;
  Array<Queue> queues_;
};

} // namespace iron_host
