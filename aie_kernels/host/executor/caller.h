// The Python thread that called us: its buffers, its GIL, its signals and its floating-point mode.
#pragma once

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "program.h"

// CPython's stable ABI, declared here because its headers need not be installed.
extern "C" {
struct PyObject;
struct PyThreadState;
struct Py_buffer {
  char *buf;
  PyObject *obj;
  ssize_t len, itemsize;
  int readonly, ndim;
  char *format;
  ssize_t *shape, *strides, *suboffsets;
  void *internal;
};
ssize_t PyList_Size(PyObject *);
PyObject *PyList_GetItem(PyObject *, ssize_t);
int PyObject_GetBuffer(PyObject *, Py_buffer *, int flags);
void PyBuffer_Release(Py_buffer *);
void PyErr_Clear();
int PyErr_CheckSignals();
PyThreadState *PyEval_SaveThread();
void PyEval_RestoreThread(PyThreadState *);
}

namespace iron_host {

inline int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Round to nearest, with or without subnormals, until the end of the scope.
class FloatMode {
public:
  explicit FloatMode(bool flush) : saved_(get()) { set(flush ? kDefault | kFlush : kDefault); }
  ~FloatMode() { set(saved_); }

private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefault = 0x1f80, kFlush = 0x8040;
  static uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0, kFlush = 1 << 24;
  static uint64_t get() { return __builtin_arm_rsr64("fpcr"); }
  static void set(uint64_t mode) { __builtin_arm_wsr64("fpcr", mode); }
#else
#error "the host back ends need an x86-64 or AArch64 processor"
#endif
  uint64_t saved_;
};

struct Argument {
  int64_t written;
};

// The memory of a list of arrays. Made and destroyed with the GIL held.
class HostBuffers {
public:
  HostBuffers(Span<Argument> arguments, PyObject *list) : views_(arguments.size) {
    if (!views_ || PyList_Size(list) != arguments.size)
      return;
    for (const Argument &argument : arguments) {
      // Flag 1 asks for writable memory. Asking for no strides means C-contiguous, and no format, any dtype.
      if (PyObject_GetBuffer(PyList_GetItem(list, held_), &views_[held_], argument.written ? 1 : 0) != 0) {
        PyErr_Clear();
        return;
      }
      ++held_;
    }
    status_ = kDone;
  }

  ~HostBuffers() {
    while (held_)
      PyBuffer_Release(&views_[--held_]);
  }

  Status status() const { return views_ ? status_ : kOutOfMemory; }
  char *data(int64_t argument) const { return views_[argument].buf; }
  int64_t size(int64_t argument) const { return views_[argument].len; }

  // How many of `nbytes` bytes from `offset` are not padding.
  int64_t present(int64_t argument, int64_t offset, int64_t nbytes) const {
    const int64_t rest = size(argument) - offset;
    return rest < 0 ? 0 : rest < nbytes ? rest : nbytes;
  }

private:
  Array<Py_buffer> views_;
  int64_t held_ = 0;
  Status status_ = kBadBuffers;
};

// Lets go of the GIL until the end of the scope.
class Caller {
public:
  static constexpr int64_t kPollNanoseconds = 50'000'000;
  static constexpr int kCallsPerPoll = 256;

  Caller() : thread_(PyEval_SaveThread()) {}
  ~Caller() { PyEval_RestoreThread(thread_); }

  // Runs Python's signal handlers now and then. If one raised, ctypes passes that on when we return.
  bool interrupted() {
    const int64_t now = nanoseconds();
    if (raised_ || now < next_poll_)
      return raised_;
    const bool first = next_poll_ == 0;
    next_poll_ = now + kPollNanoseconds;
    if (!first && syscall(SYS_gettid) == getpid()) { // only the main thread handles signals
      FloatMode mode(false);
      PyEval_RestoreThread(thread_);
      raised_ = PyErr_CheckSignals() != 0;
      thread_ = PyEval_SaveThread();
    }
    return raised_;
  }

private:
  PyThreadState *thread_;
  int64_t next_poll_ = 0;
  bool raised_ = false;
};

} // namespace iron_host
