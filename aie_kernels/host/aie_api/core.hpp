// The core that a kernel runs on: its modes, and under `sim` its memory checks and slot counts.
#pragma once

#include "../core_state.h"

#ifndef IRON_SIM
#define IRON_SIM 0
#endif

// A build with IRON_SIZING is never run. Its IR shows the operations that the chip's program would hold.
#ifndef IRON_SIZING
#define IRON_SIZING 0
#endif

// On `cpu`, a few primitives are replaced by their twins in host/twins. IRON_NO_TWINS keeps the originals.
#if !IRON_SIM && !IRON_SIZING && !defined(IRON_NO_TWINS)
#define IRON_TWINS
#endif

#if IRON_SIM
#define AIE_INLINE inline
#else
#define AIE_INLINE __attribute__((always_inline)) inline
#endif

// Vectors wider than the machine's registers never cross a library boundary.
#pragma clang diagnostic ignored "-Wpsabi"

namespace aie {

enum class rounding_mode : unsigned { floor = 0, conv_even = 12 };
enum class saturation_mode : unsigned { none = 0, saturate = 1 };

namespace host {

using namespace iron_host;

constexpr bool kSim = IRON_SIM;
constexpr bool kAie2 = __AIE_ARCH__ == 20;
constexpr unsigned kMemoryBits = kAie2 ? 256 : 512; // of one load or store

// How many operations `width` wide cover `amount`.
constexpr unsigned steps(unsigned amount, unsigned width) { return (amount + width - 1) / width; }

// Where a vector came from, which decides what the compiler can hoist out of a loop or fuse with it.
enum class Origin : unsigned char { computed, constant, broadcast, loaded, narrowed, shifted, accumulator };

#if IRON_SIM
inline thread_local CoreState *core;

inline void count(Slot slot, unsigned operations) { core->slots[slot] += operations; }
inline void refund(Slot slot, unsigned operations) {
  core->slots[slot] -= operations < core->slots[slot] ? operations : core->slots[slot];
}
inline bool rounds_to_even() { return core->rounding == unsigned(rounding_mode::conv_even); }
inline bool saturates() { return core->saturation != unsigned(saturation_mode::none); }

__attribute__((noinline)) inline void require_inside(const void *pointer, unsigned bytes, bool store) {
  const char *begin = static_cast<const char *>(pointer), *end = begin + bytes;
  bool inside = begin >= static_cast<const char *>(__builtin_frame_address(0)) && end <= core->stack_top;
  for (int i = 0; i < core->region_count; ++i)
    inside |= begin >= core->regions[i].begin && end <= core->regions[i].end;
  if (!inside)
    core->fault(core, store ? "out-of-bounds vector store" : "out-of-bounds vector load");
}

__attribute__((noinline)) inline void access(const void *pointer, unsigned bytes, bool store) {
  // The chip would drop the low address bits without a word.
  if (uintptr_t(pointer) % (bytes < kMemoryBits / 8 ? bytes : kMemoryBits / 8) != 0)
    core->fault(core, store ? "misaligned vector store" : "misaligned vector load");
  require_inside(pointer, bytes, store);
  count(store ? kSlotS : kLoads, steps(bytes * 8, kMemoryBits));
}

// Lives as long as a kernel's loop. It checks the loop's promise, and charges an innermost loop for the
// latencies that its turns cannot hide from each other.
class LoopWatch {
  // Alone, a turn takes about kLatency cycles more than its bound, but at most kSlowest times that bound.
  static constexpr uint64_t kLatency = 38, kSlowest = kAie2 ? 4 : 8;
  // The cost model doubles every bound, which already allows for so much waiting.
  static constexpr uint64_t kAllowed = 2;

  const uint64_t turns, least, number = ++core->loops;
  uint64_t issued[kSlotCount];

public:
  static constexpr unsigned kUncounted = 1u << 30; // the turns of a plain `for` are taken to be short

  __attribute__((noinline)) explicit LoopWatch(unsigned turns = kUncounted, unsigned least = 0)
      : turns(turns), least(least) {
    if (turns < least)
      core->fault(core, "a loop has fewer turns than it promises");
    __builtin_memcpy(issued, core->slots, sizeof issued);
  }

  __attribute__((noinline)) ~LoopWatch() {
    if (core->loops != number) // there was a loop inside it
      return;
    for (int slot = 0; slot < kSlotCount; ++slot)
      issued[slot] = core->slots[slot] > issued[slot] ? core->slots[slot] - issued[slot] : 0;
    const uint64_t bound = slot_bound(issued), waiting = bound + kLatency * turns;
    const uint64_t in_series = waiting < kSlowest * bound ? waiting : kSlowest * bound;
    const uint64_t overlapped = least > 1 ? least : 1; // no more turns than are promised can be under way
    const uint64_t charged = in_series / overlapped / kAllowed;
    core->stalls += charged > bound ? charged - bound : 0;
  }
};

#define IRON_WATCH_LOOP(...)                                                                                 \
  if (const aie::host::LoopWatch watch{__VA_ARGS__}; false) {                                                \
  } else

inline unsigned swap_mode(unsigned CoreState::*mode, unsigned value) {
  const unsigned old = core->*mode;
  core->*mode = value;
  return old;
}
#else
#if IRON_SIZING
extern "C" void iron_operations(int count, const void *address = nullptr);
AIE_INLINE void count(Slot, unsigned operations) { iron_operations(operations); }
AIE_INLINE void refund(Slot, unsigned operations) { iron_operations(-int(operations)); }
AIE_INLINE void access(const void *pointer, unsigned bytes, bool) {
  iron_operations(steps(bytes * 8, kMemoryBits), pointer);
}
#else
AIE_INLINE void count(Slot, unsigned) {}
AIE_INLINE void refund(Slot, unsigned) {}
AIE_INLINE void access(const void *, unsigned, bool) {}
#endif
AIE_INLINE void require_inside(const void *, unsigned, bool) {}
constexpr bool rounds_to_even() { return true; }
constexpr bool saturates() { return true; }
AIE_INLINE unsigned swap_mode(unsigned CoreState::*, unsigned value) { return value; }
#endif

// One M-slot operation handles 512 bits.
AIE_INLINE void count_moves(unsigned bits) { count(kSlotM, steps(bits, 512)); }

} // namespace host

// `cpu` has only the modes that `Modes` sets. A kernel that asks for others does not build there.
__attribute__((error("cpu always rounds to nearest even and saturates; run this kernel on sim"))) void
other_mode();

AIE_INLINE rounding_mode swap_rounding(rounding_mode mode) {
  if constexpr (!host::kSim)
    if (mode != rounding_mode::conv_even)
      other_mode();
  return rounding_mode(host::swap_mode(&host::CoreState::rounding, unsigned(mode)));
}
AIE_INLINE saturation_mode swap_saturation(saturation_mode mode) {
  if constexpr (!host::kSim)
    if (mode != saturation_mode::saturate)
      other_mode();
  return saturation_mode(host::swap_mode(&host::CoreState::saturation, unsigned(mode)));
}
AIE_INLINE void set_rounding(rounding_mode mode) { swap_rounding(mode); }
AIE_INLINE void set_saturation(saturation_mode mode) { swap_saturation(mode); }

} // namespace aie

#if IRON_SIM
extern "C" __attribute__((visibility("default"), weak)) void iron_bind_core(iron_host::CoreState *core) {
  aie::host::core = core;
}
#endif
