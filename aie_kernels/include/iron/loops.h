// The loops of a kernel. Each says whether it is unrolled, and what is known of its number of turns.
//
// Peano overlaps the turns of an innermost loop only if it knows that there will be several. If it does not,
// each turn waits for its whole chain of latencies, and a short one takes up to 8 times as long. A promise
// that is broken gives wrong code, so `sim` checks each. It also charges a loop for making none.
#pragma once

#include <aie_api/aie.hpp>

#define IRON_PRAGMA(...) _Pragma(#__VA_ARGS__)

// IRON_PLAIN builds the version to fall back to, which asks the compiler for nothing clever.
#if defined(__AIECC__) && !defined(IRON_PLAIN)
#define IRON_LEAST_TURNS(least) IRON_PRAGMA(clang loop min_iteration_count(least))
#else
#define IRON_LEAST_TURNS(least)
#endif

#ifndef IRON_WATCH_LOOP // `sim`'s aie_api defines it
#define IRON_WATCH_LOOP(...)
#endif

namespace iron {

// So many turns are enough to hide the latencies of a short one.
constexpr unsigned kLeastTurns = 4;

constexpr unsigned at_least(unsigned value, unsigned least) { return value < least ? least : value; }
constexpr unsigned at_most(unsigned value, unsigned most) { return value < most ? value : most; }

} // namespace iron

// clang-format off

// One of these two stands before each plain `for`. A loop over an array of registers must be unrolled. One
// that has a loop inside it, or that seldom runs, should not be.
#ifdef IRON_PLAIN
#define IRON_UNROLL
#else
#define IRON_UNROLL IRON_PRAGMA(clang loop unroll(full))
#endif
#define IRON_NO_UNROLL IRON_WATCH_LOOP() IRON_PRAGMA(clang loop unroll(disable))

// The others replace `for (unsigned turn = 0; turn < turns; ++turn)`. This one promises nothing, which costs
// little only if a turn is long.
#define IRON_LOOP(turn, turns)                                                                               \
  if (const unsigned turn##_end = (turns); false) {} else                                                    \
    IRON_WATCH_LOOP(turn##_end) IRON_PRAGMA(clang loop unroll(disable))                                      \
    for (unsigned turn = 0; turn < turn##_end; ++turn)

// This one promises `least` turns or more.
#define IRON_PIPELINE_AT_LEAST(least, turn, turns)                                                           \
  if (const unsigned turn##_end = (turns); false) {} else                                                    \
    IRON_WATCH_LOOP(turn##_end, least) IRON_PRAGMA(clang loop unroll(disable)) IRON_LEAST_TURNS(least)       \
    for (unsigned turn = 0; turn < turn##_end; ++turn)

// This one is for a number of turns that the compiler knows.
#define IRON_PIPELINE(turn, turns) IRON_PIPELINE_AT_LEAST((turns), turn, turns)

// This one makes up kLeastTurns by repeating its last turn. There must be one, and it must be safe to repeat.
#define IRON_PIPELINE_REPEATING(turn, turns)                                                                 \
  if (const unsigned turn##_last = (turns) - 1; false) {} else                                               \
    IRON_PIPELINE_AT_LEAST(iron::kLeastTurns, turn##_count, iron::at_least(turn##_last + 1, iron::kLeastTurns)) \
      if (const unsigned turn = iron::at_most(turn##_count, turn##_last); false) {} else

// clang-format on
