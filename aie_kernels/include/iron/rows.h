// What the routines of the rows unit share. docs/kernels.md describes the unit.
//
// A routine takes the core's work area, which begins with a Job. It works on the tile of values that has just
// been copied in. Tiles follow each other through the rows, wherever those begin and end.
#pragma once

#include "limbs.h"
#include "unaligned.h"

namespace iron::rows {

constexpr unsigned kObjectBytes = 2048, kRecordBytes = 288, kRecordValues = 256;

// One trip through the inputs. These are the words of iron/operators/rows/unit.py, in the same order.
struct Pass {
  uint32_t tiles, a_objects, b_objects, out_objects, record_objects; // the core's loops count by these
  uint32_t left;                                                     // values still to come
  uint32_t width, tile_rows, tile_rest;                              // a tile is rows * width + rest values
  uint32_t out;                                                      // the place that is sent
};

// A place is an offset in the work area.
struct Places {
  uint32_t a, b;     // the inputs
  uint32_t sum;      // a + b, or room for as many f32
  uint32_t x, y, z;  // what is worked on, the result, and what is quantized
  uint32_t spare;    // room for a copy of x, or x itself if it will be read again
  uint32_t records;  // quantized activations
  uint32_t held, lo; // limbs of what every tile needs: weights, or RoPE's tables. The second are `lo` further
  uint32_t first, second; // two tables, with a word for each row
};

enum Cursor { kA, kB, kOut, kRecords, kHeld, kScales, kCursors };

struct Job {
  Pass passes[2]; // a scan, and the pass that needs its results
  Places at;
  uint32_t tile, rows, scale_objects;
  uint32_t rounds; // If a tile is whole rows, each has a round of its own, of both passes.
  int32_t constants[5];
  // The rest changes as the job goes on.
  uint32_t cursors[kCursors];
  uint32_t count, width, row, column; // of this tile: its values, and where it begins
  uint32_t next_row, next_column;
  int32_t carried[2]; // what is known so far of a row that goes on in the next tile
};

constexpr unsigned kJobBytes = 256;
static_assert(sizeof(Job) <= kJobBytes);

IRON_INLINE Job &job_of(uint8_t *work) { return *reinterpret_cast<Job *>(work); }
IRON_INLINE int32_t *table(uint8_t *work, uint32_t place) {
  return reinterpret_cast<int32_t *>(work + place);
}

// The part of one row that is in this tile. All are counted in values.
struct Segment {
  unsigned offset, length, row, column;
  bool ends_row;
};

template <class Visit> IRON_INLINE void for_each_segment(const Job &job, Visit visit) {
  const unsigned count = job.count, width = job.width;
  IRON_NO_UNROLL
  for (unsigned offset = 0, row = job.row, column = job.column; offset < count; ++row, column = 0) {
    const unsigned rest = width - column, length = rest < count - offset ? rest : count - offset;
    visit(Segment{offset, length, row, column, length == rest});
    offset += length;
  }
}

// For a routine that treats all values alike. A short tile is run on into junk, which nobody reads.
IRON_INLINE unsigned padded_vectors(unsigned values) {
  return at_least((values + kLanes - 1) / kLanes, kLeastTurns);
}

constexpr unsigned bytes_of(Format f, unsigned values) { return values * (bits_of(f) / 8); }

// Rows that are no multiple of 32 values are taken `Lanes` at a time, repeated to fill a vector. If they
// are no multiple of 8 either, `Lanes` is 1: up to 32 of the `left` values are taken, wherever they lie.
constexpr unsigned step_of(unsigned lanes) { return lanes == 1 ? kLanes : lanes; }
IRON_INLINE unsigned one_vector(unsigned left) { return left < kLanes ? left : kLanes; }

template <class Lane, unsigned Lanes>
IRON_INLINE aie::vector<Lane, kLanes> load_some(const uint8_t *from, unsigned left = kLanes) {
  if constexpr (Lanes == kLanes) {
    return load<Lane>(from);
  } else if constexpr (Lanes > 1) {
    return load<Lane, Lanes>(from).template grow_replicate<kLanes>();
  } else if constexpr (sizeof(Lane) == 2) {
    return load_run(from, one_vector(left)).cast_to<Lane>();
  } else {
    const Bits high =
        left > 16 ? load_run(from + 64, one_vector(2 * left - 32)) : aie::zeros<int16_t, kLanes>();
    return aie::concat(load_run(from, one_vector(2 * left)).cast_to<Lane>(), high.cast_to<Lane>());
  }
}

template <unsigned Lanes, class Lane>
IRON_INLINE void store_some(uint8_t *to, const aie::vector<Lane, kLanes> &v, unsigned left = kLanes) {
  static_assert(Lanes > 1 || sizeof(Lane) == 2);
  if constexpr (Lanes > 1)
    store(to, v.template extract<Lanes>(0));
  else
    store_run(to, v.template cast_to<int16_t>(), one_vector(left));
}

template <Format F, unsigned Lanes = kLanes>
IRON_INLINE Sum load_sum(const uint8_t *from, unsigned left = kLanes) {
  if constexpr (F == kF16) {
    const Decoded d = decode_f16(load_some<int16_t, Lanes>(from, left));
    return Sum(join_halves(with_sign(d.high, d.sign), d.low));
  } else if constexpr (F == kF32) {
    return Sum(load_some<float, Lanes>(from, left));
  } else {
    return Sum(load_some<bfloat16, Lanes>(from, left));
  }
}

// As many limbs as a bf16 result can tell apart.
constexpr unsigned short_limbs(Format f) { return f == kBf16 ? 1 : 2; }

template <Format F, unsigned Lanes = kLanes, bool Truncate = false>
IRON_INLINE auto load_value(const uint8_t *from, unsigned left = kLanes) {
  if constexpr (F == kBf16)
    return Limbs<1>{load_some<bfloat16, Lanes>(from, left)};
  else
    return split<2, Truncate>(load_sum<F, Lanes>(from, left));
}

template <unsigned N, unsigned Lanes>
IRON_INLINE Limbs<N> load_held(const uint8_t *from, unsigned lo, unsigned left = kLanes) {
  Limbs<N> limbs;
  IRON_UNROLL
  for (unsigned i = 0; i < N; ++i)
    limbs.limb[i] = load_some<bfloat16, Lanes>(from + i * lo, left);
  return limbs;
}

// The f32 with these bits, in every lane.
IRON_INLINE Limbs<2> spread(int32_t bits) {
  return split<2>(Sum(aie::broadcast<int32_t, kLanes>(bits).cast_to<float>()));
}

// The integer that holds one value.
template <Format F> struct Storage {
  using Word = int16_t;
};
template <> struct Storage<kF32> {
  using Word = int32_t;
};
template <Format F> using Word = typename Storage<F>::Word;
template <Format F> constexpr Word<F> kMagnitudeBits = (1u << (bits_of(F) - 1)) - 1;

// Multiplies bf16 or f32 values by 2^shift, for the rare row that is huge or tiny. No finite value may
// overflow. They may stay where they lie.
template <Format F, unsigned Lanes>
IRON_INLINE void shift_exponents(const uint8_t *x, uint8_t *to, unsigned count, int shift) {
  using W = Word<F>;
  constexpr W kUnit = 1 << (bits_of(F) - 9);
  const W delta = W(shift * kUnit), least = W(shift < 0 ? kUnit - delta : kUnit);
  IRON_NO_UNROLL
  for (unsigned i = 0; i < count; i += Lanes, x += bytes_of(F, Lanes), to += bytes_of(F, Lanes)) {
    const auto bits = load_some<W, Lanes>(x), size = aie::bit_and(kMagnitudeBits<F>, bits);
    const auto moved = aie::select(aie::add(bits, delta), W(0), aie::lt(size, least));
    store_some<Lanes>(to, aie::select(moved, bits, aie::ge(size, W(255 * kUnit))));
  }
}

} // namespace iron::rows
