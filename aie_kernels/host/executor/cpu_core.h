// A core of `cpu`. Its kernels work straight on the host buffers, so it never has to wait.
#pragma once

#include "port.h"

namespace iron_host {

struct CorePlan {
  const Program *program;
  Span<PortPlan> ports;
  int64_t column; // its cores split the same streams
};

class CpuCore {
public:
  enum Outcome { kPaused, kFinished, kStarved };

  static int64_t footprint(const Program &program) {
    int64_t nbytes =
        aligned(program.variables.size * sizeof(intptr_t)) + aligned(program.port_count * sizeof(Port));
    for (const Variable &variable : program.variables)
      nbytes += variable.kind == Variable::kInteger ? 0 : aligned(variable.value);
    return nbytes;
  }

  void start(const CorePlan &plan, const Frame &frame, char *memory, bool alone) {
    const Program &program = *plan.program;
    const auto take = [&](int64_t nbytes) { return (memory += aligned(nbytes)) - aligned(nbytes); };
    op_ = first_op_ = program.ops.begin();
    values_ = reinterpret_cast<intptr_t *>(take(program.variables.size * sizeof(intptr_t)));
    ports_ = reinterpret_cast<Port *>(take(program.port_count * sizeof(Port)));
    live_outputs_ = shared_ports_ = taken_ = 0;
    for (int64_t i = 0; i < program.variables.size; ++i) {
      const Variable &variable = program.variables[i];
      values_[i] = variable.kind == Variable::kInteger ? variable.value : intptr_t(take(variable.value));
      if (i >= program.port_count)
        continue;
      const bool strided = plan.ports[i].period != variable.value;
      ports_[i].open(variable, plan.ports[i], frame, reinterpret_cast<char *>(values_[i]), strided && alone);
      live_outputs_ += ports_[i].is_live();
      shared_ports_ |= (plan.ports[i].shared && !alone) << i;
    }
  }

  // Pauses when `calls` runs out, and before a second object of a port that its neighbours take turns at.
  // It is finished once all the output that remains is padding.
  __attribute__((always_inline)) Outcome take_turn(int &calls) {
    intptr_t *const values = values_;
    unsigned taken = taken_;
    for (const Op *op = op_;; ++op) {
      switch (op->code) {
      case Op::kAcquire:
        if (taken >> op->variable & 1) {
          op_ = op;
          taken_ = 0;
          return kPaused;
        }
        taken |= shared_ports_ & 1u << op->variable;
        if (!(values[op->variable] = intptr_t(ports_[op->variable].acquire())))
          return kStarved;
        break;
      case Op::kRelease:
        if (ports_[op->variable].release() && --live_outputs_ == 0)
          return kFinished;
        break;
      case Op::kCall:
        call(*op, values);
        if (--calls == 0) {
          op_ = op + 1;
          taken_ = taken;
          return kPaused;
        }
        break;
      case Op::kLoop:
        op = enter_loop(op, values, op->number);
        break;
      case Op::kRtpLoop:
        op = enter_loop(op, values, *rtp_address(values[op->arguments[0]], op->number));
        break;
      case Op::kNext:
        op = repeat_loop(op, values);
        break;
      case Op::kRoundStart:
        break;
      case Op::kRoundEnd:
        op = first_op_;
        break;
      }
    }
  }

private:
  static int64_t aligned(int64_t nbytes) { return __builtin_align_up(nbytes, kCacheLine); }

  const Op *op_, *first_op_;
  intptr_t *values_;
  Port *ports_;
  int live_outputs_;
  unsigned shared_ports_, taken_; // a bit for each port
};

} // namespace iron_host
