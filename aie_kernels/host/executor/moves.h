// The host's own steps on `cpu`. They move bytes, and compute nothing.
#pragma once

#include "frame.h"

namespace iron_host {

// Strides are in bytes.
struct Axis {
  Value count;
  int64_t to, from;
};

// Calls `leaf(to, from)` at each index of the axes.
template <typename Leaf>
void for_each(const Axis *axis, const Axis *end, const Frame &frame, char *to, const char *from, Leaf leaf) {
  if (axis == end)
    return leaf(to, from);
  const int64_t count = frame(axis->count), to_stride = axis->to, from_stride = axis->from;
  if (axis + 1 == end)
    for (int64_t i = 0; i < count; ++i)
      leaf(to + i * to_stride, from + i * from_stride);
  else
    for (int64_t i = 0; i < count; ++i)
      for_each(axis + 1, end, frame, to + i * to_stride, from + i * from_stride, leaf);
}

// Calls `body` with a function that gives `nbytes`, as a constant if it is a small power of two.
template <typename Body> void with_size(int64_t nbytes, Body body) {
  switch (nbytes) {
  case 1:
    return body([] { return 1; });
  case 2:
    return body([] { return 2; });
  case 4:
    return body([] { return 4; });
  default:
    return body([=] { return nbytes; });
  }
}

// Places: to, from. Runs of `nbytes` go from one to the other.
inline void copy_runs(Span<Axis> axes, int64_t nbytes, const Frame &frame) {
  with_size(nbytes, [&](auto size) {
    for_each(axes.begin(), axes.end(), frame, frame.data(0), frame.data(1),
             [=](char *to, const char *from) { memcpy(to, from, size()); });
  });
}

// Places: to, from, and the int32 indices into each row of `from`. A negative one gives zero.
inline void take_items(Span<Axis> axes, int64_t nbytes, const Frame &frame) {
  const int32_t *indices = reinterpret_cast<const int32_t *>(frame.data(2));
  const int64_t count = frame.size(2) / sizeof(int32_t);
  with_size(nbytes, [&](auto size) {
    for_each(axes.begin(), axes.end(), frame, frame.data(0), frame.data(1), [=](char *to, const char *from) {
      for (int64_t i = 0; i < count; ++i, to += size())
        indices[i] < 0 ? memset(to, 0, size()) : memcpy(to, from + int64_t(indices[i]) * size(), size());
    });
  });
}

} // namespace iron_host
