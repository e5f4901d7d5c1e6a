// Races in DRAM. Channels do not wait for each other, so only a wait in the sequence orders two transfers.
#pragma once

#include "network.h"

namespace iron_host {

class Hazards {
public:
  Hazards(Span<Argument> arguments, const HostBuffers &host)
      : arguments_(arguments), host_(host), words_(start(arguments.size)) {}

  explicit operator bool() const { return bool(words_); }

  // What is wrong with queuing this transfer now, or null. `byte` says where.
  const char *queued(const Step &transfer, bool writes, int64_t &byte) {
    const char *fault = nullptr;
    const uint16_t fifo = transfer.fifo;
    each_word(transfer, [&](Word &word, int64_t at) {
      const char *found = writes && word.readers    ? "overwrites bytes that are still being read"
                          : !writes && word.writers ? "reads bytes whose writer was not awaited"
                          : word.writers && word.fifo != fifo
                              ? "overwrites bytes whose writer was not awaited"
                              : nullptr;
      if (found && !fault)
        fault = found, byte = at;
      ++(writes ? word.writers : word.readers);
      word.fifo = writes ? fifo : word.fifo;
    });
    return fault;
  }

  // A read is over when its last byte has left, and a write only when its token has been awaited.
  void retired(const Step &transfer, bool writes) {
    each_word(transfer, [&](Word &word, int64_t) { --(writes ? word.writers : word.readers); });
  }

private:
  struct Word {
    uint16_t readers, writers, fifo;
  };

  // Only arguments that are written have words.
  int64_t start(int64_t argument) const {
    int64_t words = 0;
    for (int64_t i = 0; i < argument; ++i)
      words += arguments_[i].written ? (host_.size(i) + 3) / 4 : 0;
    return words;
  }

  template <typename Visit> void each_word(const Step &transfer, Visit visit) {
    if (!arguments_[transfer.argument].written)
      return;
    Word *words = words_.data() + start(transfer.argument);
    const int64_t nbytes = transfer.nbytes() / (transfer.strides[2] ? 1 : transfer.counts[2]);
    for (int64_t moved = 0; moved < nbytes; moved += transfer.length) {
      const int64_t offset = transfer.address(moved);
      const int64_t end = offset + host_.present(transfer.argument, offset, transfer.length);
      for (int64_t at = offset; at < end; at += 4)
        visit(words[at / 4], at);
    }
  }

  Span<Argument> arguments_;
  const HostBuffers &host_;
  Array<Word> words_;
};

} // namespace iron_host
