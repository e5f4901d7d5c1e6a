// A core of `sim`. It runs until it has to wait, and checks what each kernel call did.
#pragma once

#include <setjmp.h>

#include "fabric.h"

namespace iron_host {

class Core {
public:
  enum Outcome { kBlocked, kMoved, kFaulted };

  static int64_t footprint(const Program &program) {
    int64_t nbytes = 2 * Memory::footprint(program.variables.size * sizeof(intptr_t));
    for (const Variable &variable : program.variables)
      if (variable.kind == Variable::kInput || variable.kind == Variable::kBuffer)
        nbytes += Memory::footprint(variable.value);
    return nbytes;
  }

  void start(const SimCore &core, Fabric &fabric, Memory &memory, Report &report) {
    core_ = &core;
    fabric_ = &fabric;
    report_ = &report;
    op_ = program().ops.begin();
    state_.fault = fault;
    const Span<Variable> variables = program().variables;
    values_ = reinterpret_cast<intptr_t *>(memory.allocate(variables.size * sizeof(intptr_t)));
    originals_ = reinterpret_cast<char **>(memory.allocate(variables.size * sizeof(char *)));
    for (int64_t i = 0; i < variables.size; ++i) {
      const Variable &variable = variables[i];
      values_[i] = variable.kind == Variable::kInteger  ? variable.value
                   : variable.kind == Variable::kBuffer ? intptr_t(memory.allocate(variable.value))
                                                        : 0;
      originals_[i] = variable.kind == Variable::kInput ? memory.allocate(variable.value) : nullptr;
    }
  }

  // Stops after a while even if it could go on, so that the caller can look for Ctrl-C.
  Outcome run() {
    for (int count = 0; count < Caller::kCallsPerPoll; ++count, ++op_) {
      if (op_->code == Op::kAcquire && !is_ready())
        return count ? kMoved : kBlocked;
      if (!step())
        return kFaulted;
    }
    return kMoved;
  }

  bool is_mid_round() const { return mid_round_; }

  void report_wait() const {
    const Variable &port = program().variables[op_->variable];
    say(*report_, "\n  %s waits for %s object of fifo %s", program().tile,
        port.kind == Variable::kInput ? "a full" : "an empty", port.name);
  }

private:
  const Program &program() const { return *core_->program; }
  char *pointer(int64_t variable) const { return reinterpret_cast<char *>(values_[variable]); }

  bool is_ready() const {
    const int64_t end = core_->ends[op_->variable];
    return program().variables[op_->variable].kind == Variable::kInput ? fabric_->can_read(end)
                                                                       : fabric_->can_write(end);
  }

  bool fail(const char *what, const char *name) const {
    say(*report_, "%s ", program().tile);
    if (op_->code == Op::kCall)
      say(*report_, "in kernel %s ", op_->name);
    say(*report_, "%s %s", what, name);
    return false;
  }

  bool step() {
    switch (op_->code) {
    case Op::kAcquire:
      return acquire(op_->variable);
    case Op::kRelease:
      return release(op_->variable);
    case Op::kCall:
      return call_checked();
    case Op::kLoop:
      op_ = enter_loop(op_, values_, op_->number);
      return true;
    case Op::kRtpLoop: {
      const int32_t count = *rtp_address(values_[op_->arguments[0]], op_->number);
      if (count == Memory::kJunk)
        return fail("reads junk: no command has yet set the count in",
                    program().variables[op_->arguments[0]].name);
      op_ = enter_loop(op_, values_, count);
      return true;
    }
    case Op::kNext:
      op_ = repeat_loop(op_, values_);
      return true;
    case Op::kRoundStart:
      return true;
    case Op::kRoundEnd:
      if (!mid_round_)
        return fail("spins for ever:", "a round of it moves no object");
      mid_round_ = false;
      op_ = program().ops.begin();
      return true;
    }
  }

  bool acquire(int64_t port) {
    const Variable &variable = program().variables[port];
    if (values_[port])
      return fail("already holds an object of fifo", variable.name);
    values_[port] = intptr_t(fabric_->object(core_->ends[port]));
    if (variable.kind == Variable::kInput) {
      memcpy(originals_[port], pointer(port), variable.value);
      mid_round_ = true;
    } else {
      Memory::spoil(pointer(port), variable.value);
    }
    return true;
  }

  bool release(int64_t port) {
    if (!values_[port])
      return fail("releases an object that it does not hold, of fifo", program().variables[port].name);
    values_[port] = 0;
    fabric_->advance(core_->ends[port]);
    mid_round_ = true;
    return true;
  }

  bool call_checked() {
    const Span<int64_t> arguments{op_->arguments, op_->argument_count};
    state_.region_count = 0;
    for (const int64_t i : arguments) {
      const Variable &variable = program().variables[i];
      if (variable.kind == Variable::kInteger)
        continue;
      if (!values_[i])
        return fail("is given an object that the core does not hold, of fifo", variable.name);
      state_.regions[state_.region_count++] = {pointer(i), pointer(i) + variable.value};
    }
    memset(state_.slots, 0, sizeof state_.slots);
    state_.stalls = state_.block_streams = 0;
    if (!call_kernel())
      return false;
    for (const int64_t i : arguments) {
      const Variable &variable = program().variables[i];
      if (variable.kind == Variable::kInteger)
        continue;
      if (Memory::written_after(pointer(i), variable.value))
        return fail("wrote out of bounds, past the end of", variable.name);
      if (Memory::written_before(pointer(i)))
        return fail("wrote out of bounds, before the start of", variable.name);
      // The chip would allow it, but on `cpu` that object is the user's array.
      if (originals_[i] && memcmp(originals_[i], pointer(i), variable.value) != 0)
        return fail("wrote to its input", variable.name);
    }
    tally();
    return true;
  }

  __attribute__((noinline)) bool call_kernel() {
    state_.stack_top = static_cast<const char *>(__builtin_frame_address(0));
    if (op_->bind_core)
      op_->bind_core(&state_);
    if (_setjmp(on_fault_))
      return false;
    call(*op_, values_);
    return true;
  }

  [[noreturn]] static void fault(CoreState *state, const char *message) {
    Core &core = *reinterpret_cast<Core *>(state);
    core.fail("faulted:", message);
    _longjmp(core.on_fault_, 1);
  }

  void tally() {
    Tally &tally = report_->tallies[core_->first_tally + op_->number];
    for (int slot = 0; slot < kSlotCount; ++slot)
      tally.slots[slot] += state_.slots[slot];
    tally.cycles += slot_bound(state_.slots) + state_.stalls;
    ++tally.calls;
  }

  CoreState state_; // first, so that `fault` can find its core
  const SimCore *core_;
  Fabric *fabric_;
  Report *report_;
  const Op *op_;
  intptr_t *values_;
  char **originals_; // of each input object, as it arrived
  bool mid_round_;
  jmp_buf on_fault_;
};

} // namespace iron_host
