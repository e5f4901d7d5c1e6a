// Threads that help one caller at a time. The caller offers seats, works too, and waits only for those taken.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <atomic>

#include "caller.h"

namespace iron_host {

class Pool {
public:
  using Task = void (*)(void *);

  // Invite up to `helpers` threads to call `task(context)`. False if another caller has the pool.
  bool offer(Task task, void *context, uint32_t helpers) {
    if (owned_.exchange(true))
      return false;
    while (threads_ < helpers && threads_ < kMaxThreads && spawn())
      avoided_cpu_ = -1;
    keep_off_this_cpu();
    task_ = task;
    context_ = context;
    seats_ = helpers;
    ++offers_;
    if (const uint32_t asleep = sleepers_; asleep && threads_ - asleep < helpers)
      wake(offers_, helpers - (threads_ - asleep));
    return true;
  }

  // Withdraw the offer, and wait for the threads that took it, calling `poll` now and then.
  template <typename Poll> void finish(Poll poll) {
    seats_ &= ~kOpenSeats;
    if (!spin([&] { return seats_ == 0; })) {
      caller_asleep_ = true;
      while (const uint32_t seats = seats_) {
        const timespec timeout{0, Caller::kPollNanoseconds};
        sleep(seats_, seats, &timeout);
        poll();
      }
      caller_asleep_ = false;
    }
    owned_ = false;
  }

  // A forked child has none of its parent's threads.
  void forget_threads() {
    threads_ = 0;
    seats_ = sleepers_ = 0;
    owned_ = caller_asleep_ = false;
  }

private:
  // `seats_` counts open seats in its low half and taken ones in its high half.
  static constexpr uint32_t kTakenSeat = 1 << 16, kOpenSeats = kTakenSeat - 1;
  static constexpr uint32_t kMaxThreads = 31; // a design has at most 32 cores, and the caller takes one
  // Long enough to bridge the Python between two layers, and short enough to leave the CPU to torch.
  static constexpr int64_t kSpinNanoseconds = 100'000;

  static void sleep(std::atomic<uint32_t> &word, uint32_t expected, const timespec *timeout) {
    syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, expected, timeout);
  }

  static void wake(std::atomic<uint32_t> &word, uint32_t count) {
    syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, count);
  }

  template <typename Ready> static bool spin(Ready ready) {
    for (const int64_t end = nanoseconds() + kSpinNanoseconds; !ready(); sched_yield())
      if (nanoseconds() > end)
        return false;
    return true;
  }

  bool spawn() {
    sigset_t all, saved; // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    const auto start = [](void *pool) -> void * { static_cast<Pool *>(pool)->serve(); };
    const bool started = pthread_create(&handles_[threads_], nullptr, start, this) == 0;
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
    if (started)
      pthread_detach(handles_[threads_++]);
    return started;
  }

  // Linux often wakes a thread on its waker's CPU and leaves it there, taking turns while another CPU idles.
  void keep_off_this_cpu() {
    const int cpu = sched_getcpu();
    cpu_set_t others;
    if (cpu == avoided_cpu_ || sched_getaffinity(0, sizeof others, &others) != 0)
      return;
    avoided_cpu_ = cpu;
    CPU_CLR(cpu, &others);
    for (uint32_t i = 0; i < threads_ && CPU_COUNT(&others) > 0; ++i)
      pthread_setaffinity_np(handles_[i], sizeof others, &others);
  }

  bool take_seat() {
    for (uint32_t seats = seats_; seats & kOpenSeats;)
      if (seats_.compare_exchange_weak(seats, seats - 1 + kTakenSeat))
        return true;
    return false;
  }

  [[noreturn]] void serve() {
    for (;;) {
      const uint32_t seen = offers_;
      if (take_seat()) {
        task_(context_);
        if ((seats_ -= kTakenSeat) == 0 && caller_asleep_)
          wake(seats_, 1);
      }
      if (!spin([&] { return offers_ != seen; })) {
        ++sleepers_;
        sleep(offers_, seen, nullptr);
        --sleepers_;
      }
    }
  }

  std::atomic<bool> owned_{false}, caller_asleep_{false};
  std::atomic<uint32_t> seats_{0}, offers_{0}, sleepers_{0};
  uint32_t threads_ = 0;
  pthread_t handles_[kMaxThreads] = {};
  int avoided_cpu_ = -1;
  Task task_ = nullptr;
  void *context_ = nullptr;
};

} // namespace iron_host
