// The twins of the two ways in which include/iron/matmul.h and record.h load weights.
#pragma once

#include <iron/kernel.h>

namespace iron::twins {

// On the chip a DMA brings the weights ahead of time. Here each load asks for those that will soon be needed.
// They go to the second cache, since the nearest can await too few lines to keep DRAM busy.
template <unsigned Bytes> IRON_INLINE void prefetch_ahead(const uint8_t *from) {
  constexpr unsigned kAhead = 2048;
  for (unsigned line = 0; line < Bytes; line += 64)
    __builtin_prefetch(from + kAhead + line, 0, 2);
}

template <class Lane, unsigned N> IRON_INLINE aie::vector<Lane, N> load_streamed(const uint8_t *from) {
  prefetch_ahead<N * sizeof(Lane)>(from);
  return load<Lane, N>(from);
}

IRON_INLINE Sum load_f16(const uint8_t *from) {
  using namespace aie::host;
  return Sum(convert<float>(reinterpret<_Float16>(load_streamed<int16_t, kLanes>(from).lanes_)));
}

} // namespace iron::twins
