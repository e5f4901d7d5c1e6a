// What `sim`'s executor and the checked aie_api share about the core that is running.
#pragma once

#include <stdint.h>

namespace iron_host {

// A core issues one operation a cycle on each slot. A plain load may use A or B, so it is counted apart.
enum Slot { kSlotA, kSlotB, kSlotS, kSlotM, kSlotV, kLoads, kSlotCount };

// The busiest slot bounds the cycles that these operations take. Two slots can load.
inline uint64_t slot_bound(const uint64_t (&issued)[kSlotCount]) {
  uint64_t cycles = (issued[kLoads] + 1) / 2;
  for (int slot = 0; slot < kLoads; ++slot)
    cycles = issued[slot] > cycles ? issued[slot] : cycles;
  return cycles;
}

constexpr int kMaxArguments = 6;

struct Region {
  const char *begin;
  const char *end;
};

struct CoreState {
  // The values of aie::rounding_mode and aie::saturation_mode. Zero is the reset state: floor, and none.
  unsigned rounding;
  unsigned saturation;
  // A kernel may touch its arguments, and the stack below `stack_top`.
  Region regions[kMaxArguments];
  int region_count;
  const char *stack_top;
  uint64_t slots[kSlotCount];
  // What the loops that are not pipelined add to the bound of the slots, and how many loops have begun.
  uint64_t stalls, loops;
  unsigned block_streams; // that are open for reading
  // Ends the run with an error. It does not return.
  void (*fault)(CoreState *core, const char *message);
};

} // namespace iron_host

// Each kernel library that is built for `sim` exports this. It sets the calling thread's core.
extern "C" void iron_bind_core(iron_host::CoreState *core);
