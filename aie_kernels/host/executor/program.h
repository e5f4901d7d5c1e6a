// A core's program, which `cpu` and `sim` both interpret. iron/backends/host/tables.py mirrors these structs.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../core_state.h"

namespace iron_host {

constexpr int64_t kCacheLine = 64;

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

enum Status { kDone, kBadBuffers, kInterrupted, kOutOfMemory, kFailed };

template <typename T> struct Span {
  const T *data;
  int64_t size;

  const T &operator[](int64_t i) const { return data[i]; }
  const T *begin() const { return data; }
  const T *end() const { return data + size; }
};

// Zeroed, aligned memory. There is no C++ run-time library, so no operator new. Null if the heap is full.
template <typename T> class Array {
public:
  explicit Array(int64_t size) : block_(calloc(size * sizeof(T) + kCacheLine, 1)) {}
  Array(const Array &) = delete;
  ~Array() { free(block_); }

  explicit operator bool() const { return block_; }
  T *data() const { return reinterpret_cast<T *>(__builtin_align_up(block_, kCacheLine)); }
  T &operator[](int64_t i) const { return data()[i]; }

private:
  void *block_;
};

// A register of the interpreter: it holds a pointer, or an integer. A core's fifo ends come first.
struct Variable {
  enum Kind : int64_t { kInput, kOutput, kBuffer, kInteger } kind;
  int64_t value; // the size in bytes, or the integer
  const char *name;
  int64_t bursts; // of a fifo: its objects are read or written all at once
};

struct Op {
  enum Code : int64_t { kAcquire, kRelease, kCall, kLoop, kRtpLoop, kNext, kRoundStart, kRoundEnd } code;
  int64_t variable; // the fifo end, or the loop's counter
  int64_t jump;     // from a loop to its kNext, or back
  int64_t number;   // the loop's count, the RTP's index, or which of the core's kernels is called
  int64_t argument_count;
  int64_t arguments[kMaxArguments]; // variables: the kernel's arguments, or the RTP's buffer
  void (*kernel)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);
  void (*bind_core)(CoreState *);
  const char *name;
};

struct Program {
  const char *tile;
  Span<Op> ops;
  Span<Variable> variables;
  int64_t port_count;
};

// Arguments travel in registers, so a kernel that takes fewer never sees the rest.
__attribute__((no_sanitize("function"))) inline void call(const Op &op, const intptr_t *values) {
  const int64_t *a = op.arguments;
  op.kernel(values[a[0]], values[a[1]], values[a[2]], values[a[3]], values[a[4]], values[a[5]]);
}

inline int32_t *rtp_address(intptr_t buffer, int64_t index) {
  return reinterpret_cast<int32_t *>(buffer) + index;
}

// These two return the op before the next one to run.
inline const Op *enter_loop(const Op *op, intptr_t *values, int64_t count) {
  values[op->variable] = count;
  return count > 0 ? op : op + op->jump;
}

inline const Op *repeat_loop(const Op *op, intptr_t *values) {
  return --values[op->variable] > 0 ? op + op->jump : op;
}

} // namespace iron_host
