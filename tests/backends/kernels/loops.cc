// Copies of 128-byte objects, in loops of each kind. A turn moves one vector, and there are 16 turns.
#include <iron/kernel.h>

using namespace iron;

IRON_INLINE void turn(Input x, Output y, unsigned i) { copy<64>(y + i % 2 * 64, x + i % 2 * 64); }

extern "C" void promising_all(Input x, Output y) {
  IRON_PIPELINE (i, 16)
    turn(x, y, i);
}

extern "C" void promising_two(Input x, Output y) {
  IRON_PIPELINE_AT_LEAST (2, i, 16)
    turn(x, y, i);
}

extern "C" void promising_nothing(Input x, Output y) {
  IRON_NO_UNROLL
  for (unsigned i = 0; i < 16; ++i)
    turn(x, y, i);
}

extern "C" void with_one_long_turn(Input x, Output y) {
  IRON_LOOP (once, 1) {
    IRON_UNROLL
    for (unsigned i = 0; i < 16; ++i)
      turn(x, y, i);
  }
}

extern "C" void around_a_promise(Input x, Output y) {
  IRON_LOOP (once, 1)
    promising_all(x, y);
}

extern "C" void repeating_the_second(Input x, Output y) {
  IRON_PIPELINE_REPEATING (i, 2)
    copy<64>(y + 64 * i, x + 64 * i);
}

extern "C" void promising_too_much(Input x, Output y) {
  IRON_PIPELINE_AT_LEAST (17, i, 16)
    turn(x, y, i);
}
