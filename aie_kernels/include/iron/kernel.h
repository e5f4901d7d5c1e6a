// What every kernel uses: its vector types, its modes, and byte-addressed loads and stores.
#pragma once

#include <aie_api/aie.hpp>
#include <stdint.h>

#include "loops.h"

#define IRON_ALWAYS __attribute__((always_inline))
#define IRON_INLINE IRON_ALWAYS inline

namespace iron {

// Kernels work on 32 values at a time: one register of bf16, and one MX block.
constexpr unsigned kLanes = 32;

using Bits = aie::vector<int16_t, kLanes>;
using Bf16 = aie::vector<bfloat16, kLanes>;
using Sum = aie::accum<accfloat, kLanes>;
using IntSum = aie::accum<acc32, kLanes>;

// Peano pipelines a loop only if the function's own parameters are restrict.
using Input = const uint8_t *__restrict;
using Output = uint8_t *__restrict;

// A core starts out rounding toward minus infinity, and keeps its modes from one kernel to the next.
class Modes {
  const aie::rounding_mode rounding = aie::swap_rounding(aie::rounding_mode::conv_even);
  const aie::saturation_mode saturation = aie::swap_saturation(aie::saturation_mode::saturate);

public:
  IRON_INLINE Modes() {}
  IRON_INLINE ~Modes() {
    aie::set_rounding(rounding);
    aie::set_saturation(saturation);
  }
};

template <class Lane, unsigned N = kLanes> IRON_INLINE aie::vector<Lane, N> load(const uint8_t *from) {
  return aie::load_v<N>(reinterpret_cast<const Lane *>(from));
}

template <class Lane, unsigned N> IRON_INLINE void store(uint8_t *to, const aie::vector<Lane, N> &v) {
  aie::store_v(reinterpret_cast<Lane *>(to), v);
}

// Peano for AIE2 can fail on storing a whole vector that was just converted and is used again.
IRON_INLINE void store_halves(uint8_t *to, const Bits &v) {
  store(to, v.extract<16>(0));
  store(to + 32, v.extract<16>(1));
}

template <unsigned Bytes> IRON_INLINE void copy(uint8_t *to, const uint8_t *from) {
  for (unsigned i = 0; i < Bytes; i += 64)
    store(to + i, load<int32_t, 16>(from + i));
}

template <unsigned Bytes> IRON_INLINE void clear(uint8_t *to) {
  for (unsigned i = 0; i < Bytes; i += 64)
    store(to + i, aie::zeros<int32_t, 16>());
}

// For a body that can be neither repeated nor run past its end, such as a sum's. The loop is there twice, so
// the body should be short. It may only load, since a lambda can lose the `restrict` of what it captures.
template <class Body> IRON_INLINE void for_any_turns(unsigned turns, Body body) {
  if (turns >= kLeastTurns) {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, turn, turns)
      body(turn);
  } else {
    IRON_LOOP (turn, turns)
      body(turn);
  }
}

// aie_api wants a scalar of the lanes' own type.
constexpr int16_t i16(int value) { return static_cast<int16_t>(value); }

IRON_INLINE Bf16 as_bf16(const Bits &v) { return v.cast_to<bfloat16>(); }
IRON_INLINE Bits as_bits(const Bf16 &v) { return v.cast_to<int16_t>(); }
IRON_INLINE Bf16 narrow(const Sum &v) { return v.to_vector<bfloat16>(); }

// The bf16 with these bits, in every lane.
template <int Pattern> IRON_INLINE Bf16 constant() {
  return as_bf16(aie::broadcast<int16_t, kLanes>(i16(Pattern)));
}

// The bf16 bits of 2^exponent.
constexpr int power_of_two(int exponent) { return (exponent + 127) << 7; }

constexpr int16_t kOne = power_of_two(0), kInfinity = 0x7f80, kNan = 0x7fc0, kMagnitude = 0x7fff,
                  kSign = i16(0x8000);

// One value for each of 32 groups, kept in memory so that each can be broadcast in turn.
class Table {
  alignas(64) int16_t values[kLanes];

public:
  IRON_INLINE void set(const Bits &v) { store_halves(reinterpret_cast<uint8_t *>(values), v); }
  IRON_INLINE Bits operator[](unsigned group) const { return aie::broadcast<int16_t, kLanes>(values[group]); }
};

} // namespace iron
