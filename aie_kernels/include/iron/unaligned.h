// Runs of 1 to 32 halfwords that begin anywhere. Only the aligned vectors that hold some of a run are
// touched.
#pragma once

#include "kernel.h"

namespace iron {

IRON_INLINE aie::mask<kLanes> first_lanes(unsigned count) {
  return aie::mask<kLanes>::from_uint32(~0u >> (kLanes - count));
}

template <class Byte> IRON_INLINE Byte *vector_of(Byte *byte) { return byte - uintptr_t(byte) % 64; }

// The other lanes are zero.
IRON_INLINE Bits load_run(const uint8_t *from, unsigned count) {
  const Bits low = load<int16_t>(vector_of(from)), high = load<int16_t>(vector_of(from + 2 * count - 1));
  return aie::select(i16(0), aie::shuffle_down_fill(low, high, uintptr_t(from) % 64 / 2), first_lanes(count));
}

// Vectors are counted from `start`, since a buffer of AIE2 may begin at half of one.
IRON_INLINE void store_run(uint8_t *start, unsigned offset, const Bits &v, unsigned count) {
  const unsigned skipped = offset % 64 / 2;
  const Bits turned = aie::shuffle_down_rotate(v, -skipped % kLanes);
  const uint32_t all = ~0u >> (kLanes - count);
  const auto merge = [&](uint8_t *at, uint32_t lanes) IRON_ALWAYS {
    store(at, aie::select(load<int16_t>(at), turned, aie::mask<kLanes>::from_uint32(lanes)));
  };
  merge(start + offset / 64 * 64, all << skipped);
  merge(start + (offset + 2 * count - 1) / 64 * 64, all >> 1 >> (kLanes - 1 - skipped));
}

IRON_INLINE void store_run(uint8_t *to, const Bits &v, unsigned count) {
  store_run(vector_of(to), uintptr_t(to) % 64, v, count);
}

} // namespace iron
