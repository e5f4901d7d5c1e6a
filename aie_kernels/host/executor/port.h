// A core's end of a fifo on `cpu`: a cursor over the host buffers.
#pragma once

#include "caller.h"

namespace iron_host {

// `count` objects of a host buffer, `stride` bytes apart, gone through `repeat` times.
struct Run {
  int64_t argument, offset, stride, count, repeat;
};

// The number of objects up to and including the last that is not all padding.
inline int64_t live_objects(Span<Run> runs, const HostBuffers &host) {
  int64_t before = 0, live = 0;
  for (const Run &run : runs) {
    if (const int64_t present = host.present(run.argument, run.offset, run.count * run.stride))
      live = before + (run.repeat - 1) * run.count + (present + run.stride - 1) / run.stride;
    before += run.repeat * run.count;
  }
  return live;
}

class Port {
public:
  void open(const Variable &variable, Span<Run> runs, const HostBuffers &host, char *scratch, bool prefetch) {
    host_ = &host;
    next_run_ = runs.begin();
    last_run_ = runs.end();
    left_ = repeats_ = 0;
    nbytes_ = dirty_ = variable.value;
    scratch_ = scratch;
    is_output_ = variable.kind == Variable::kOutput;
    prefetch_ = prefetch && !is_output_;
    live_ = is_output_ ? live_objects(runs, host) : 0;
  }

  bool is_live() const { return live_ > 0; }

  // The next object, or null if the sequence moves no more of them.
  char *acquire() {
    if (left_ == 0 && !rewind())
      return nullptr;
    const int64_t offset = offset_;
    offset_ += stride_;
    --left_;
    if (offset + nbytes_ > size_) [[unlikely]]
      return pad(offset);
    if (prefetch_ && left_ && offset_ + nbytes_ <= size_)
      prefetch(data_ + offset_);
    return data_ + offset;
  }

  // Of an output. True if that was the last object that anyone will see.
  bool release() {
    if (const int64_t offset = offset_ - stride_; offset < size_ && offset + nbytes_ > size_) [[unlikely]]
      memcpy(data_ + offset, scratch_, size_ - offset);
    return --live_ == 0;
  }

private:
  bool rewind() {
    if (repeats_ == 0) {
      if (next_run_ == last_run_)
        return false;
      repeats_ = next_run_++->repeat;
    }
    const Run &run = next_run_[-1];
    --repeats_;
    data_ = host_->data(run.argument);
    size_ = host_->size(run.argument);
    offset_ = run.offset;
    stride_ = run.stride;
    left_ = run.count;
    return true;
  }

  char *pad(int64_t offset) {
    if (!is_output_) {
      const int64_t present = offset < size_ ? size_ - offset : 0;
      if (present)
        memcpy(scratch_, data_ + offset, present);
      if (dirty_ > present)
        memset(scratch_ + present, 0, dirty_ - present);
      dirty_ = present;
    }
    return scratch_;
  }

  // The processor cannot foresee the jump over the objects of cores on other threads.
  void prefetch(const char *object) const {
    for (int64_t i = 0; i < nbytes_; i += kCacheLine)
      __builtin_prefetch(object + i, 0, 2);
  }

  char *data_;
  int64_t size_, offset_, stride_, left_, nbytes_, live_;
  bool is_output_, prefetch_;
  const HostBuffers *host_;
  const Run *next_run_, *last_run_;
  int64_t repeats_;
  char *scratch_;
  int64_t dirty_; // the scratch is zero from here on
};

} // namespace iron_host
