// The `cpu` back end: each core runs to completion on some thread, straight on the host buffers.
#include "pool.h"
#include "port.h"

namespace iron_host {

struct RtpValue {
  int64_t variable, index, value;
};

struct CorePlan {
  const Program *program;
  Span<Span<Run>> ports;
  Span<RtpValue> rtps;
};

struct Plan {
  Span<Argument> arguments;
  Span<CorePlan> cores;
};

namespace {

// A thread must have this much to stream through to be worth waking.
constexpr int64_t kBytesPerThread = 96 << 10;

constinit Pool pool;

int64_t aligned(int64_t nbytes) { return __builtin_align_up(nbytes, kCacheLine); }

class Job {
public:
  Job(const Plan &plan, const HostBuffers &host, int64_t threads)
      : host_(host), threads_(threads), cores_(plan.cores.size) {
    if (!cores_) {
      status_ = kOutOfMemory;
      return;
    }
    for (const CorePlan &core : plan.cores)
      schedule(core);
  }

  Status run() {
    Caller caller;
    work(&caller);
    if (offered_)
      pool.finish([&] { poll(&caller); });
    return status_;
  }

private:
  // A core that has only padding to write is left out.
  void schedule(const CorePlan &core) {
    const Program &program = *core.program;
    bool live = false;
    for (int64_t i = 0; i < program.port_count && !live; ++i)
      live = program.variables[i].kind == Variable::kOutput && live_objects(core.ports[i], host_);
    if (!live)
      return;
    cores_[core_count_++] = &core;
    for (int64_t i = 0; i < program.port_count; ++i)
      bytes_ += live_objects(core.ports[i], host_) * program.variables[i].value;
    int64_t memory =
        aligned(program.variables.size * sizeof(intptr_t)) + aligned(program.port_count * sizeof(Port));
    for (const Variable &variable : program.variables)
      memory += variable.kind == Variable::kInteger ? 0 : aligned(variable.value);
    memory_bytes_ = memory > memory_bytes_ ? memory : memory_bytes_;
  }

  void invite_helpers() {
    int64_t threads = threads_;
    for (const int64_t limit : (int64_t[]){core_count_ - next_core_, bytes_ / kBytesPerThread})
      threads = limit < threads ? limit : threads;
    if (threads > 1)
      offered_ = pool.offer([](void *job) { static_cast<Job *>(job)->work(nullptr); }, this, threads - 1);
  }

  // `caller` is null on the pool's threads.
  void work(Caller *caller) {
    void *block = malloc(memory_bytes_ + kCacheLine);
    if (!block) {
      status_ = kOutOfMemory;
      return;
    }
    FloatMode mode(true);
    while (status_ == kDone) {
      if (caller && !offered_) // again for each core, since another caller may have had the pool
        invite_helpers();
      const int64_t index = next_core_++;
      if (index >= core_count_)
        break;
      run_core(*cores_[index], __builtin_align_up(static_cast<char *>(block), kCacheLine), caller);
    }
    free(block);
  }

  bool poll(Caller *caller) {
    if (caller && caller->interrupted())
      status_ = kInterrupted;
    return status_ == kDone;
  }

  void run_core(const CorePlan &core, char *memory, Caller *caller) {
    const Program &program = *core.program;
    const auto take = [&](int64_t nbytes) { return (memory += aligned(nbytes)) - aligned(nbytes); };
    auto *values = reinterpret_cast<intptr_t *>(take(program.variables.size * sizeof(intptr_t)));
    auto *ports = reinterpret_cast<Port *>(take(program.port_count * sizeof(Port)));
    int live_outputs = 0;
    for (int64_t i = 0; i < program.variables.size; ++i) {
      const Variable &variable = program.variables[i];
      values[i] = variable.kind == Variable::kInteger ? variable.value : intptr_t(take(variable.value));
      if (i < program.port_count) {
        ports[i].open(variable, core.ports[i], host_, reinterpret_cast<char *>(values[i]));
        live_outputs += ports[i].is_live();
      }
    }
    for (const RtpValue &rtp : core.rtps)
      *rtp_address(values[rtp.variable], rtp.index) = rtp.value;

    int calls_to_poll = Caller::kCallsPerPoll;
    for (const Op *op = program.ops.begin();; ++op) {
      switch (op->code) {
      case Op::kAcquire:
        if (!(values[op->variable] = intptr_t(ports[op->variable].acquire()))) {
          status_ = kFailed;
          return;
        }
        break;
      case Op::kRelease:
        if (ports[op->variable].release() && --live_outputs == 0) {
          poll(caller);
          return;
        }
        break;
      case Op::kCall:
        call(*op, values);
        if (--calls_to_poll == 0) {
          if (!poll(caller))
            return;
          calls_to_poll = Caller::kCallsPerPoll;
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
        op = program.ops.begin();
        break;
      }
    }
  }

  const HostBuffers &host_;
  const int64_t threads_;
  Array<const CorePlan *> cores_;
  int64_t core_count_ = 0, bytes_ = 0, memory_bytes_ = 0;
  bool offered_ = false;
  std::atomic<Status> status_{kDone};
  alignas(kCacheLine) std::atomic<int64_t> next_core_{0};
};

} // namespace

extern "C" Status iron_cpu_run(const Plan *plan, PyObject *buffers, int64_t threads) {
  const HostBuffers host(plan->arguments, buffers);
  return host.status() == kDone ? Job(*plan, host, threads).run() : host.status();
}

extern "C" void iron_forget_threads() { pool.forget_threads(); }

} // namespace iron_host
