// The `cpu` back end: runs a schedule's steps in turn, and hands each step's cores out to threads.
//
// Cores that split one stream take turns on one thread, as a gang, so that it goes through memory in order.
// Run one after another, each would also drag in its neighbours' objects.
#include "cpu_core.h"
#include "moves.h"
#include "pool.h"

namespace iron_host {

struct Work {
  enum Code : int64_t { kCores, kCopy, kTake } code;
  Span<Place> places;
  Span<CorePlan> cores;
  Span<Axis> axes;
  Value nbytes;
};

// The last argument is the table that Values refer to.
struct Plan {
  Span<Argument> arguments;
  Span<Work> steps;
};

namespace {

// A thread must have this much to stream through to be worth waking.
constexpr int64_t kBytesPerThread = 96 << 10;
constexpr int kMaxGang = 4, kMaxCores = 32;

constinit Pool pool;

class Job {
public:
  Job(Span<CorePlan> cores, const Frame &frame, int64_t threads) : frame_(frame) {
    for (const CorePlan &core : cores)
      schedule(core);
    threads_ = most(1, least(threads, bytes_ / kBytesPerThread));
    // Gangs are harder to share out evenly. They are worth at most a quarter more work on the busiest thread.
    form_gangs(kMaxGang);
    if (4 * waves(gang_count_) * largest_gang_ > 5 * waves(core_count_))
      form_gangs(1);
  }

  Status run(Caller &caller) {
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
      live = program.variables[i].kind == Variable::kOutput && live_objects(core.ports[i], frame_);
    if (!live)
      return;
    cores_[core_count_++] = &core;
    for (int64_t i = 0; i < program.port_count; ++i)
      bytes_ += live_objects(core.ports[i], frame_) * program.variables[i].value;
    core_memory_ = most(core_memory_, CpuCore::footprint(program));
  }

  void form_gangs(int64_t limit) {
    gang_count_ = largest_gang_ = 0;
    for (int64_t i = 0, size = 0; i < core_count_; ++i) {
      if (i == 0 || size == limit || cores_[i]->column != cores_[i - 1]->column) {
        gang_starts_[gang_count_++] = i;
        size = 0;
      }
      largest_gang_ = most(largest_gang_, ++size);
    }
    gang_starts_[gang_count_] = core_count_;
  }

  int64_t waves(int64_t pieces) const { return (pieces + threads_ - 1) / threads_; }

  void invite_helpers() {
    if (const int64_t helpers = least(threads_, gang_count_ - next_gang_) - 1; helpers > 0)
      offered_ = pool.offer([](void *job) { static_cast<Job *>(job)->work(nullptr); }, this, helpers);
  }

  // `caller` is null on the pool's threads.
  void work(Caller *caller) {
    char *block = static_cast<char *>(malloc(largest_gang_ * core_memory_ + kCacheLine));
    if (!block) {
      status_ = kOutOfMemory;
      return;
    }
    FloatMode mode(true);
    while (poll(caller)) {
      if (caller && !offered_) // again for each gang, since another caller may have had the pool
        invite_helpers();
      const int64_t gang = next_gang_++;
      if (gang >= gang_count_)
        break;
      run_gang(gang, __builtin_align_up(block, kCacheLine), caller);
    }
    free(block);
  }

  bool poll(Caller *caller) {
    if (caller && caller->interrupted())
      status_ = kInterrupted;
    return status_ == kDone;
  }

  void run_gang(int64_t gang, char *memory, Caller *caller) {
    CpuCore cores[kMaxGang];
    int64_t size = gang_starts_[gang + 1] - gang_starts_[gang];
    for (int64_t i = 0; i < size; ++i)
      cores[i].start(*cores_[gang_starts_[gang] + i], frame_, memory + i * core_memory_, size == 1);
    int calls_to_poll = Caller::kCallsPerPoll;
    for (int64_t i = 0; size > 0; i = i < size ? i : 0) {
      const CpuCore::Outcome outcome = cores[i].take_turn(calls_to_poll);
      if (outcome == CpuCore::kStarved) {
        status_ = kFailed;
        return;
      }
      if (outcome == CpuCore::kFinished) {
        memmove(cores + i, cores + i + 1, (--size - i) * sizeof(CpuCore));
      } else if (calls_to_poll > 0) {
        ++i;
      } else {
        if (!poll(caller))
          return;
        calls_to_poll = Caller::kCallsPerPoll;
      }
    }
  }

  const Frame &frame_;
  const CorePlan *cores_[kMaxCores];
  int64_t gang_starts_[kMaxCores + 1];
  int64_t core_count_ = 0, gang_count_ = 0, largest_gang_ = 0;
  int64_t threads_ = 1, bytes_ = 0, core_memory_ = 0;
  bool offered_ = false;
  std::atomic<Status> status_{kDone};
  alignas(kCacheLine) std::atomic<int64_t> next_gang_{0};
};

} // namespace

// Unless `times` is null, it gets the nanoseconds of each step.
extern "C" Status iron_cpu_run(const Plan *plan, PyObject *buffers, int64_t threads, int64_t *times) {
  const HostBuffers host(plan->arguments, buffers);
  if (host.status() != kDone)
    return host.status();
  const auto *table = reinterpret_cast<const int64_t *>(host.data(plan->arguments.size - 1));
  Caller caller;
  for (const Work &step : plan->steps) {
    const int64_t start = times ? nanoseconds() : 0;
    const Frame frame(step.places, host, table);
    if (step.code == Work::kCopy)
      copy_runs(step.axes, frame(step.nbytes), frame);
    else if (step.code == Work::kTake)
      take_items(step.axes, frame(step.nbytes), frame);
    else if (const Status status = Job(step.cores, frame, threads).run(caller); status != kDone)
      return status;
    if (times)
      *times++ = nanoseconds() - start;
  }
  return kDone;
}

extern "C" void iron_forget_threads() { pool.forget_threads(); }

} // namespace iron_host
