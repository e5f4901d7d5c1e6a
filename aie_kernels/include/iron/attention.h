// What the kernels of the attention unit share: its sizes, and a core's work area. iron/operators/attention/
// layout.py chooses the sizes, and mirrors the two structs.
#pragma once

#include "elementary.h"
#include "unaligned.h"

namespace iron {

constexpr Format kQuery = IRON_QUERY, kCache = IRON_CACHE;
constexpr unsigned kSize = IRON_SIZE, kDepth = (kSize + 31) / 32 * 32; // of a head, and padded
constexpr unsigned kLimbs = kQuery == kBf16 ? 1 : 2;

// An object holds kBlock positions of kSlab heads. Of those, a core works on kShare and kHeads.
constexpr unsigned kBlock = IRON_BLOCK, kSlab = IRON_SLAB, kShare = IRON_SHARE, kHeads = IRON_HEADS;
constexpr unsigned kHeadBytes = kDepth * bits_of(kCache) / 8, kObject = kBlock * kSlab * kHeadBytes;
constexpr unsigned kSpan = IRON_SPAN; // the most objects of keys before their values

// Each of a core's heads has kGroup queries, padded to kRows. They are dealt out to the kSharers cores that
// see the same positions kPiece at a time, and their results go back so.
constexpr unsigned kGroup = IRON_GROUP, kRows = (kGroup + 3) / 4 * 4;
constexpr unsigned kPiece = IRON_PIECE, kSharers = IRON_SHARERS, kResult = 2 * kPiece * kDepth;
constexpr bool kByHead = kPiece == kHeads * kGroup; // else all the sharers work on one head

// A vector of scores is 32 queries at one position, or else 4 queries at 8. A cell is those at 8 positions.
constexpr bool kWide = kRows % 32 == 0;
constexpr unsigned kDown = kWide ? 32 : 4, kAcross = kLanes / kDown, kCell = 8 / kAcross;
constexpr unsigned kVectors = kHeads * kRows / kDown;

// Codes, and heads with junk after them, are copied out of an object before use.
constexpr bool kStaged = kCache != kBf16 || kSize != kDepth;
constexpr bool kRagged = kByHead && kSize != kDepth; // a token's heads lie end to end in DRAM all the same
constexpr unsigned kPitch = 2 * kDepth * (kStaged ? kHeads : kSlab);

struct Job {
  int32_t loops[6], reports, pieces;
  int32_t keys;           // how many of those that are sent are real
  int32_t distance;       // from the first key to the first query
  int32_t window, oldest; // the last query sees no key before that one, counted from the first query
  int32_t queries, queries_a_token;
  int32_t factor[2];     // limbs of what turns a product into a power of two
  int32_t floor, margin; // f32: differences of products that give weights of 0, and of 256
  int32_t value_scale[2];
  int32_t unused[2];
  // The rest is the core's own.
  int32_t sharer, first;         // its place among the sharers, and its first position in an object
  int32_t heads, rows;           // those that have queries
  int32_t scored, weighed, done; // objects of keys and of values in this span, and before it
  int32_t next, kept;            // bytes: to the next that `collect` wants, and those it has
  int32_t given;                 // results
};

struct alignas(64) Work {
  Job job;
  // Also what has been collected of a partial result.
  uint8_t queries[kLimbs * kHeads * kRows * 2 * kDepth + (kWide ? 0 : 64 * kVectors)];
  uint8_t sums[kHeads * kRows][4 * kDepth]; // of weights times values; before that, the queries as they came
  uint8_t tops[kVectors][128];              // the product that has weight 1
  uint8_t totals[kVectors][128];            // of the weights
  uint8_t tokens[kVectors][64];             // each lane's query's token, less its place in the vector
  uint8_t cells[kVectors][kSpan * kShare / 8][kCell * 128]; // products; then, in half the room, bf16 weights
  uint8_t staged[kStaged ? kShare * kPitch : 64];
};
static_assert(sizeof(Job) == 128 && sizeof(Work) == IRON_WORK_BYTES);

using Words = aie::vector<int32_t, kLanes>;

// A masked product, and the top before any is seen.
constexpr int32_t kHidden = (0x8000u | power_of_two(100)) << 16, kNoTop = (0x8000u | power_of_two(99)) << 16;

IRON_INLINE Sum as_sum(const Words &v) { return Sum(v.cast_to<float>()); }
IRON_INLINE Words as_words(const Sum &v) { return v.to_vector<float>().cast_to<int32_t>(); }
IRON_INLINE Sum load_sum(const uint8_t *from) { return Sum(load<float>(from)); }
IRON_INLINE void store_sum(uint8_t *to, const Sum &v) { store(to, v.to_vector<float>()); }
IRON_INLINE Bf16 spread(int32_t bits) { return as_bf16(aie::broadcast<int16_t, kLanes>(i16(bits))); }
IRON_INLINE int32_t limited(int32_t v, int32_t low, int32_t high) {
  return v < low ? low : v > high ? high : v;
}

// The first of the core's positions in an object of this span, and how many of them are real.
IRON_INLINE int32_t position_of(const Job &job, int32_t object) {
  return (job.done + object) * int32_t(kBlock) + job.first;
}
IRON_INLINE unsigned live_in(const Job &job, int32_t object) {
  return limited(job.keys - position_of(job, object), 0, kShare);
}

// From 8 rows of 32 values to 32 rows of 8.
IRON_INLINE void transpose(Bits *v) {
  IRON_UNROLL
  for (unsigned step = 1; step < 8; step *= 2) {
    Bits zipped[8];
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned a = i / step * 2 * step + i % step;
      const auto [low, high] = aie::interleave_zip(v[a], v[a + step], step);
      zipped[2 * i] = low;
      zipped[2 * i + 1] = high;
    }
    IRON_UNROLL
    for (unsigned i = 0; i < 8; ++i)
      v[i] = zipped[i];
  }
}

} // namespace iron
