// A core's end of a fifo on `cpu`: a cursor over the host buffers.
#pragma once

#include "frame.h"

namespace iron_host {

// Runs of `length` bytes, through three dimensions, innermost first.
struct Transfer {
  int64_t place;
  Value offset, length, counts[3];
  int64_t strides[3];
};

// Of every `period` bytes that the transfers move, the core's object is those from `offset`.
struct PortPlan {
  Span<Transfer> transfers;
  int64_t offset, period;
  int64_t shared; // with the column's other cores, through its memory tile
};

// The number of objects up to and including the last that may hold more than padding.
inline int64_t live_objects(const PortPlan &plan, const Frame &frame) {
  int64_t before = 0, live = 0;
  for (const Transfer &transfer : plan.transfers) {
    const int64_t runs = frame(transfer.counts[0]) * frame(transfer.counts[1]) * frame(transfer.counts[2]);
    const int64_t nbytes = runs * frame(transfer.length);
    if (const int64_t rest = frame.size(transfer.place) - frame(transfer.offset); rest > 0)
      live = before + (runs == 1 ? least(rest, nbytes) : nbytes);
    before += nbytes;
  }
  return live > plan.offset ? (live - plan.offset + plan.period - 1) / plan.period : 0;
}

// An object that lies whole in a buffer is handed out as it is. Any other goes through the scratch.
class Port {
public:
  void open(const Variable &variable, const PortPlan &plan, const Frame &frame, char *scratch,
            bool prefetch) {
    frame_ = &frame;
    next_ = plan.transfers.begin();
    last_ = plan.transfers.end();
    left_ = -plan.offset;
    period_ = plan.period;
    nbytes_ = variable.value;
    scratch_ = scratch;
    is_output_ = variable.kind == Variable::kOutput;
    prefetch_ = variable.bursts || (prefetch && !is_output_);
    lead_ = variable.bursts ? 3 * period_ : 0; // so that memory is busy while the core works on a burst
    scatter_ = false;
    live_ = is_output_ ? live_objects(plan, frame) : 0;
    for (int i = 0; i < 3; ++i)
      index_[i] = counts_[i] = 0;
  }

  bool is_live() const { return live_ > 0; }

  // The next object, or null if the sequence moves no more of them.
  char *acquire() {
    if (left_ <= 0 && !next_run())
      return nullptr;
    if (left_ < nbytes_ || position_ + nbytes_ > size_) [[unlikely]] {
      scatter_ = is_output_;
      return is_output_ || exchange() ? scratch_ : nullptr;
    }
    char *object = data_ + position_;
    skip(period_);
    if (const int64_t ahead = position_ + lead_; prefetch_ && ahead + nbytes_ <= size_)
      prefetch(data_ + ahead);
    return object;
  }

  // Of an output. True if that was the last object that anyone will see.
  bool release() {
    if (scatter_) [[unlikely]] {
      scatter_ = false;
      exchange();
    }
    return --live_ == 0;
  }

private:
  void skip(int64_t nbytes) {
    position_ += nbytes;
    left_ -= nbytes;
  }

  // Moves on to the run that holds the next byte. Below zero, `left_` is what remains to be skipped.
  bool next_run() {
    do {
      int i = 0;
      while (i < 3 && ++index_[i] >= counts_[i])
        index_[i++] = 0;
      if (i == 3 && !next_transfer())
        return false;
      const int64_t *strides = next_[-1].strides;
      position_ = start_ + index_[0] * strides[0] + index_[1] * strides[1] + index_[2] * strides[2] - left_;
      left_ += length_;
    } while (left_ <= 0);
    return true;
  }

  bool next_transfer() {
    if (next_ == last_)
      return false;
    const Transfer &transfer = *next_++;
    const Frame &frame = *frame_;
    data_ = frame.data(transfer.place);
    size_ = frame.size(transfer.place);
    start_ = frame(transfer.offset);
    length_ = frame(transfer.length);
    for (int i = 0; i < 3; ++i)
      counts_[i] = frame(transfer.counts[i]);
    // A long run is cut into pieces for a DMA's sake. Whole again, its objects need no copying.
    if (transfer.strides[0] == length_)
      length_ *= counts_[0], counts_[0] = 1;
    return true;
  }

  // Gathers the scratch from its runs, or scatters it to them. Padding reads as zeros, and is not written.
  bool exchange() {
    for (int64_t done = 0; done < nbytes_;) {
      if (left_ <= 0 && !next_run())
        return false;
      if (const int64_t gathered = is_output_ ? 0 : gather_runs(done)) {
        done += gathered;
        continue;
      }
      const int64_t nbytes = least(left_, nbytes_ - done),
                    present = most(0, least(nbytes, size_ - position_));
      if (present && is_output_)
        memcpy(data_ + position_, scratch_ + done, present);
      else if (present)
        memcpy(scratch_ + done, data_ + position_, present);
      if (present < nbytes && !is_output_)
        memset(scratch_ + done + present, 0, nbytes - present);
      skip(nbytes);
      done += nbytes;
    }
    skip(period_ - nbytes_);
    return true;
  }

  // Runs of whole cache lines, which are too short to pay for a call each. Those of the next object are
  // fetched meanwhile. Gives the bytes that it took, if any.
  int64_t gather_runs(int64_t done) {
    if (left_ != length_ || length_ % kCacheLine)
      return 0;
    const int64_t length = length_, stride = next_[-1].strides[0];
    const int64_t runs = least(counts_[0] - index_[0], (nbytes_ - done) / length), last = (runs - 1) * stride;
    if (runs < 2 || position_ + last + length > size_)
      return 0;
    const char *from = data_ + position_;
    for (char *to = scratch_ + done, *end = to + runs * length; to < end; to += length, from += stride) {
      for (int64_t i = 0; i < length; i += kCacheLine) {
        __builtin_memcpy(to + i, from + i, kCacheLine);
        __builtin_prefetch(from + last + stride + i, 0, 2);
      }
    }
    index_[0] += runs - 1;
    position_ += last;
    skip(length);
    return runs * length;
  }

  // The processor cannot foresee the jump over the objects of cores on other threads, and it fetches nothing
  // between bursts.
  void prefetch(const char *object) const {
    for (int64_t i = 0; i < nbytes_; i += kCacheLine)
      __builtin_prefetch(object + i, 0, 2);
  }

  char *data_;
  int64_t size_, position_, left_, period_, nbytes_, lead_, live_;
  bool is_output_, prefetch_, scatter_;
  const Frame *frame_;
  const Transfer *next_, *last_;
  int64_t start_, length_, index_[3], counts_[3];
  char *scratch_;
};

} // namespace iron_host
