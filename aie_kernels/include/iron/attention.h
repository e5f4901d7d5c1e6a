// What the kernels of the attention unit share: its sizes, and a core's work area. iron/operators/attention/
// layout.py chooses the sizes, and mirrors the structs.
//
// A query's result must not depend on which others go with it. So objects and spans begin at multiples of
// their length, a key that a query does not see adds exactly zero, and wide and narrow code add in one order.
#pragma once

#include "softmax.h"
#include "unaligned.h"

namespace iron {

constexpr Format kQuery = IRON_QUERY, kCache = IRON_CACHE;
constexpr unsigned kSize = IRON_SIZE, kDepth = (kSize + 31) / 32 * 32; // of a head, and padded
constexpr unsigned kLimbs = kQuery == kBf16 ? 1 : 2;

// An object holds kBlock positions of kSlab heads. Of those, a core works on kShare and kHeads.
constexpr unsigned kBlock = IRON_BLOCK, kSlab = IRON_SLAB, kShare = IRON_SHARE, kHeads = IRON_HEADS;
constexpr unsigned kHeadBytes = kDepth * bits_of(kCache) / 8, kObject = kBlock * kSlab * kHeadBytes;
constexpr unsigned kSpan = IRON_SPAN; // the most objects of keys before their values

// Each of a core's heads has room for kGroup queries, padded to kRows. They are dealt out to the kSharers
// cores that see the same positions a piece at a time, and their results go back so. A piece has kRun queries
// of each head. If the sharers have heads of their own, a piece is a token; else they all work on one head.
constexpr unsigned kGroup = IRON_GROUP, kRows = (kGroup + 3) / 4 * 4;
constexpr unsigned kRun = IRON_RUN, kPiece = kHeads * kRun, kResult = 2 * kPiece * kDepth;
constexpr unsigned kSharers = IRON_SHARERS;
constexpr bool kByHead = IRON_BY_HEAD;

// Program memory is short, so a unit has the code for these only if some call needs it.
constexpr bool kHasSinks = IRON_SINKS, kHasCap = IRON_CAP;

// A vector of scores is 32 queries at one position, or else 4 queries at 8. A cell is those at 8 positions.
constexpr bool kWide = !kByHead && kRows % 32 == 0;
constexpr unsigned kDown = kWide ? 32 : 4, kAcross = kLanes / kDown, kCell = 8 / kAcross;
constexpr unsigned kVectors = kHeads * kRows / kDown;
constexpr unsigned kGrain = IRON_GRAIN; // the positions that are scored together

// AIE2P spreads out the queries anew for each grain. Where deep heads leave room for only 8 positions, dot
// products cost half as much. They add in another order, so only cores that share out positions use them.
constexpr bool kDots = __AIE_ARCH__ == 21 && IRON_MERGES && kGrain == 8 && kDepth >= 256 && kDepth % 64 == 0;

// Codes, and heads with junk after them, are copied out of an object before use.
constexpr bool kStaged = kCache != kBf16 || kSize != kDepth;
constexpr bool kRagged = kByHead && kSize != kDepth; // a token's heads lie end to end in DRAM all the same
constexpr unsigned kPitch = 2 * kDepth * (kStaged ? kHeads : kSlab);
constexpr unsigned kStagedBytes = kStaged ? kShare * kPitch : 0,
                   kTurnedBytes = kWide ? 0 : 2 * kGrain * kDepth;

// The operands that a call need not have. Each that it has comes as one object, in this order.
enum Extra { kBounds = 1, kKeyScales = 2, kValueScales = 4, kSinks = 8 };

struct Job {
  int32_t loops[8], pieces, reports;
  int32_t extras, shared_extras; // those to come, and the scales among them that are one for all heads
  int32_t start, stride;         // the position of the next object, and from one object to the next
  int32_t keys;                  // no position from this one on is real
  int32_t first_key, end_key;    // the positions that the first token sees, but for the two ends of the cache
  int32_t queries, queries_a_token;
  int32_t factor;                 // f32: what turns a product into a power of two, but for the keys' scale
  int32_t key_scale, value_scale; // f32
  int32_t cap;                    // f32: the soft cap as a power of two, or 0 for none
  // The rest is the core's own.
  int32_t sharer, first;   // its place among the sharers, and its first position in an object
  int32_t heads, rows;     // the heads that have queries, and how many each has
  int32_t scored, weighed; // objects of keys and of values in this span
  int32_t next, kept;      // bytes: to the next that `collect` wants, and those it has
  int32_t given;           // objects of results

  // Counts that index the work area stay within it even if a miscompiled kernel has left them junk.
  IRON_INLINE unsigned live_heads() const { return at_most(heads, kHeads); }
  IRON_INLINE unsigned live_rows() const { return at_most(rows, kGroup); }
};

struct Scales {
  int32_t key, value;    // f32
  int32_t factor[2];     // limbs of what turns a product into a power of two
  int32_t floor, margin; // f32: differences of products that give weights of 0, and of 256
  int32_t slope[2];      // with a cap: limbs of the factor for a product before it is capped
};

struct alignas(64) Work {
  Job job;
  // A row of each head sees the positions from its first to before its end. Neither falls from row to row.
  int32_t firsts[kRows], ends[kRows];
  int32_t sinks[kHeads * kRows]; // f32
  Scales scales[kHeads];
  // Also what has been collected of a partial result.
  alignas(64) uint8_t queries[kLimbs * kHeads * kRows * 2 * kDepth + (kByHead ? 64 * kVectors : 0)];
  uint8_t sums[kHeads * kRows][4 * kDepth]; // of weights times values; before that, the queries as they came
  uint8_t tops[kVectors][128];              // the product that has weight 1
  uint8_t totals[kVectors][128];            // of the weights
  // Products; then, in half the room, bf16 weights; at the end, two limbs of the totals' inverses.
  uint8_t cells[kVectors][kSpan * kShare / 8][kCell * 128];
  uint8_t staged[at_least(kStagedBytes + kTurnedBytes, 64)]; // rows of an object; then keys, transposed
};
static_assert(sizeof(Job) == 128 && sizeof(Work) == IRON_WORK_BYTES);

IRON_INLINE Bf16 spread(int32_t bits) { return as_bf16(aie::broadcast<int16_t, kLanes>(i16(bits))); }
IRON_INLINE int32_t limited(int32_t v, int32_t low, int32_t high) {
  return v < low ? low : v > high ? high : v;
}

IRON_INLINE Limbs<2> split_word(int32_t word) { return split<2>(as_sum(everywhere(word))); }
IRON_INLINE Limbs<2> limbs_of(const int32_t (&bits)[2]) { return {spread(bits[0]), spread(bits[1])}; }

constexpr int32_t kMinusInfinity = kSignBit | kInfinite;

struct Positions {
  unsigned first, end;

  IRON_INLINE bool empty() const { return first >= end; }
  IRON_INLINE Positions in_grains() const {
    return {first / kGrain * kGrain, (end + kGrain - 1) / kGrain * kGrain};
  }
};

// What any of `rows` rows sees of some objects of this span, counted from the core's first position in them.
IRON_INLINE Positions seen_by(const Work &work, unsigned row, unsigned rows, unsigned object,
                              unsigned objects = 1) {
  const int32_t start = work.job.start + object * work.job.stride, length = objects * kShare;
  return {unsigned(limited(work.firsts[row] - start, 0, length)),
          unsigned(limited(work.ends[row + rows - 1] - start, 0, length))};
}

// Calls f(head, row) for every `Step`-th row that has a query.
template <unsigned Step, class F> IRON_INLINE void for_rows(const Job &job, F f) {
  const unsigned heads = job.live_heads(), rows = job.live_rows();
  IRON_NO_UNROLL
  for (unsigned head = 0; head < heads; ++head) {
    IRON_NO_UNROLL
    for (unsigned row = 0; row < rows; row += Step)
      f(head, row);
  }
}

IRON_INLINE unsigned vector_at(unsigned head, unsigned row) { return (head * kRows + row) / kDown; }

// A row's place among the core's queries as they come, which is that of its result too.
IRON_INLINE unsigned arrival_of(unsigned head, unsigned row) {
  return row / kRun * kPiece + head * kRun + row % kRun;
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
