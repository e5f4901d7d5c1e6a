// The `sim` back end: one dispatch on a freshly loaded array.
//
// Where the chip would race, the worse order is taken. The cores get no further than they must before each
// step of the sequence.
#include "sim_core.h"

namespace iron_host {
namespace {

class Simulation {
public:
  Simulation(const SimSequence &sequence, const HostBuffers &host, Report &report)
      : network_(*sequence.network), report_(report), memory_(footprint(network_)),
        fabric_(sequence, host, report), cores_(network_.cores.size) {}

  Status run(Span<Step> steps) {
    if (!memory_ || !fabric_ || !cores_)
      return kOutOfMemory;
    fabric_.allocate(memory_);
    for (int64_t i = 0; i < network_.cores.size; ++i)
      cores_[i].start(network_.cores[i], fabric_, memory_, report_);
    settle();
    // The cores will do the same again, for the next dispatch, at the end of this one. Count it once.
    for (const SimCore &core : network_.cores)
      for (const Op &op : core.program->ops)
        if (op.code == Op::kCall)
          report_.tallies[core.first_tally + op.number] = {};
    for (const Step &step : steps)
      if (status_ == kDone)
        perform(step);
    if (status_ == kDone)
      require_clean_end();
    return status_;
  }

private:
  static int64_t footprint(const Network &network) {
    int64_t nbytes = Fabric::footprint(network);
    for (const SimCore &core : network.cores)
      nbytes += Core::footprint(*core.program);
    return nbytes;
  }

  // Gives every DMA and every core a turn. False if none could use it, or the run is over.
  bool sweep() {
    bool moved = fabric_.move();
    for (int64_t i = 0; i < network_.cores.size && status_ == kDone; ++i) {
      const Core::Outcome outcome = cores_[i].run();
      moved |= outcome == Core::kMoved;
      if (outcome == Core::kFaulted)
        status_ = kFailed;
      else if (outcome == Core::kMoved && caller_.interrupted())
        status_ = kInterrupted;
    }
    return moved && status_ == kDone;
  }

  void settle() {
    while (sweep()) {
    }
  }

  void perform(const Step &step) {
    switch (step.code) {
    case Step::kTransfer:
      if (!fabric_.enqueue(step))
        status_ = kFailed;
      break;
    case Step::kWait:
      while (status_ == kDone && !fabric_.take_token(step.fifo))
        if (!sweep() && status_ == kDone)
          report_deadlock(step);
      break;
    }
  }

  void report_deadlock(const Step &wait) {
    say(report_, "deadlock: the runtime sequence waits for a token of fifo %s",
        network_.fifos[wait.fifo].name);
    for (int64_t i = 0; i < network_.cores.size; ++i)
      cores_[i].report_wait();
    fabric_.report_transfers(false);
    status_ = kFailed;
  }

  // Whatever is left in the array would be taken for the start of the next dispatch.
  void require_clean_end() {
    say(report_, "the runtime sequence ends before its output is written:");
    if (fabric_.report_transfers(true)) {
      status_ = kFailed;
      return;
    }
    report_.message[0] = '\0';
    settle();
    if (status_ != kDone)
      return;
    say(report_, "data is left over at the end of the run:");
    if (fabric_.report_leftovers())
      status_ = kFailed;
    for (int64_t i = 0; i < network_.cores.size; ++i)
      if (cores_[i].is_mid_round()) {
        cores_[i].report_wait();
        say(report_, ", in the middle of a round");
        status_ = kFailed;
      }
  }

  const Network &network_;
  Report &report_;
  Memory memory_;
  Fabric fabric_;
  Array<Core> cores_;
  Caller caller_;
  Status status_ = kDone;
};

} // namespace

extern "C" Status iron_sim_run(const SimSequence *sequence, PyObject *buffers, Report *report) {
  const HostBuffers host(sequence->arguments, buffers);
  if (host.status() != kDone)
    return host.status();
  FloatMode mode(false); // the checked aie_api flushes where the chip does, and nowhere else
  return Simulation(*sequence, host, *report).run(sequence->steps);
}

} // namespace iron_host
