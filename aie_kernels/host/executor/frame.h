// What one step of `cpu` works on: its parts of the host buffers, and the run-time parameters.
#pragma once

#include "caller.h"

namespace iron_host {

constexpr int kMaxPlaces = 16;

// `base` plus one of the numbers that the caller worked out from the parameters. Slot 0 holds zero.
struct Value {
  int64_t base, slot;
};

struct Place {
  int64_t buffer;
  Value offset, nbytes;
};

class Frame {
public:
  Frame(Span<Place> places, const HostBuffers &host, const int64_t *table) : table_(table) {
    for (int64_t i = 0; i < places.size; ++i) {
      const Place &place = places[i];
      const int64_t offset = (*this)(place.offset);
      sizes_[i] = host.present(place.buffer, offset, (*this)(place.nbytes));
      data_[i] = host.data(place.buffer) + (sizes_[i] ? offset : 0);
    }
  }

  int64_t operator()(Value value) const { return value.base + table_[value.slot]; }
  char *data(int64_t place) const { return data_[place]; }
  int64_t size(int64_t place) const { return sizes_[place]; }

private:
  const int64_t *table_;
  char *data_[kMaxPlaces];
  int64_t sizes_[kMaxPlaces];
};

} // namespace iron_host
