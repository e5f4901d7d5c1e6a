// The k largest values of each row, in order. Rows stream past a sorted list, and a vector costs three
// comparisons unless one of its values beats the list's last.
#include <iron/formats.h>
#include <iron/unaligned.h>

using namespace iron;

namespace {

template <bool Wide> struct Storage {
  using Signed = int16_t;
  using Unsigned = uint16_t;
};
template <> struct Storage<true> {
  using Signed = int32_t;
  using Unsigned = uint32_t;
};
using Signed = Storage<IRON_INPUT == kF32>::Signed;
using Unsigned = Storage<IRON_INPUT == kF32>::Unsigned;

constexpr unsigned kBytes = sizeof(Signed), kSignBit = 1u << (8 * kBytes - 1);
constexpr int32_t kInfinite = IRON_INPUT == kF32 ? 0x7f800000 : IRON_INPUT == kF16 ? 0x7c00 : kInfinity;
constexpr int32_t kNanRank = kInfinite + 1, kNoRank = -kNanRank;

// The words of iron/operators/top_k/design.py.
struct Job {
  uint32_t objects, value_objects, index_objects;
  uint32_t k, rows, width, pitch; // a row has `width` values, and begins `pitch` after the one before
  uint32_t column, results, given[2];
  uint32_t unused[5];
};

// The list begins after one vector, whose ranks nothing beats.
constexpr unsigned kAbove = 16;
using Entries = aie::vector<int32_t, 16>;

struct alignas(64) Work {
  Job job;
  int32_t ranks[kAbove + IRON_MOST], bits[kAbove + IRON_MOST], places[kAbove + IRON_MOST];
  uint8_t results[2][4 * IRON_RESULTS]; // values, and indices
};
static_assert(sizeof(Work) == IRON_WORK_BYTES);

IRON_INLINE unsigned k_of(const Work &work) { return at_least(at_most(work.job.k, IRON_MOST), 1); }

// Ranks order as the values do. The two zeros are equal, and so are all NaNs, which are above infinity.
IRON_INLINE int32_t rank_of(Unsigned bits) {
  const int32_t size = bits & (kSignBit - 1);
  return size > kInfinite ? kNanRank : bits & kSignBit ? -size : size;
}

IRON_INLINE void clear_list(Work &work) {
  aie::store_v(work.ranks, aie::broadcast<int32_t, 16>(kNanRank));
  IRON_LOOP (i, (k_of(work) + 15) / 16)
    aie::store_v(work.ranks + kAbove + 16 * i, aie::broadcast<int32_t, 16>(kNoRank));
}

// The entry goes after its equals, and those that it beats move down one place.
IRON_INLINE void insert(Work &work, int32_t rank, int32_t bits, int32_t place) {
  IRON_NO_UNROLL
  for (unsigned at = (k_of(work) + 15) / 16 * 16; at > 0 && work.ranks[at + 15] < rank; at -= 16) {
    const auto moved = [&](const int32_t *list) IRON_ALWAYS {
      return aie::shuffle_down_fill(aie::load_v<16>(list + at - 16), aie::load_v<16>(list + at), 15);
    };
    const Entries ranks = aie::broadcast<int32_t, 16>(rank);
    const auto stays = aie::ge(aie::load_v<16>(work.ranks + at), ranks);
    const auto is_new = aie::ge(moved(work.ranks), ranks);
    const auto update = [&](int32_t *list, int32_t word) IRON_ALWAYS {
      const Entries changed = aie::select(moved(list), aie::broadcast<int32_t, 16>(word), is_new);
      aie::store_v(list + at, aie::select(changed, aie::load_v<16>(list + at), stays));
    };
    update(work.ranks, rank);
    update(work.bits, bits);
    update(work.places, place);
  }
}

// Finds the lanes that may beat this rank. Negative floats order against their bits.
IRON_INLINE uint32_t rivals(const aie::vector<Signed, kLanes> &values, int32_t rank) {
  const auto bits = values.cast_to<Unsigned>();
  const auto above = aie::broadcast<Signed, kLanes>(Signed(rank < 0 ? 0 : rank));
  const auto below = aie::broadcast<Unsigned, kLanes>(Unsigned(rank < 0 ? kSignBit | -rank : 0));
  const auto negative_nans = aie::lt(Unsigned(kSignBit | kInfinite), bits);
  return (aie::lt(above, values) | aie::lt(bits, below) | negative_nans).to_uint32();
}

// Takes in the object's values from `first` to `end`. The first is at `column` of its row.
IRON_INLINE void search(Input object, Work &work, unsigned first, unsigned end, unsigned column) {
  const int32_t *last = work.ranks + kAbove + k_of(work) - 1;
  IRON_NO_UNROLL
  for (unsigned at = first / kLanes * kLanes; at < end; at += kLanes) {
    uint32_t lanes = rivals(load<Signed>(object + kBytes * at), *last);
    if (lanes == 0)
      continue;
    lanes &= ~0u << (at_least(first, at) - at) & ~0u >> (at + kLanes - at_most(end, at + kLanes));
    IRON_NO_UNROLL
    for (; lanes; lanes &= lanes - 1) {
      const unsigned i = at + 31 - __builtin_clz(lanes & -lanes);
      const Unsigned bits = reinterpret_cast<const Unsigned *>(object)[i];
      if (const int32_t rank = rank_of(bits); rank > *last)
        insert(work, rank, bits, column + i - first);
    }
  }
}

IRON_INLINE void keep_results(Work &work) {
  const unsigned k = k_of(work), done = work.job.results;
  IRON_LOOP (i, (k + 15) / 16) {
    const unsigned at = done + 16 * i, count = at_most(k - 16 * i, 16);
    Bits values = aie::load_v<16>(work.bits + kAbove + 16 * i).cast_to<int16_t>();
    if constexpr (kBytes == 2)
      values = aie::filter_even(values).grow_replicate<kLanes>();
    store_run(work.results[0], kBytes * at, values, kBytes / 2 * count);
    store_run(work.results[1], 4 * at, aie::load_v<16>(work.places + kAbove + 16 * i).cast_to<int16_t>(),
              2 * count);
  }
  work.job.results += k;
}

} // namespace

extern "C" void top_k_begin(Input command, Work *__restrict work) {
  copy<sizeof(Job)>(reinterpret_cast<uint8_t *>(work), command);
}

extern "C" void top_k_scan(Input object, Work *__restrict work) {
  Job &job = work->job;
  IRON_NO_UNROLL
  for (unsigned at = 0; at < IRON_TILE && job.rows;) {
    const unsigned column = job.column, stop = column < job.width ? job.width : job.pitch;
    const unsigned count = at_least(at_most(stop - column, IRON_TILE - at), 1);
    if (column == 0)
      clear_list(*work);
    if (column < job.width)
      search(object, *work, at, at + count, column);
    if (column + count == job.width) {
      keep_results(*work);
      --job.rows;
    }
    job.column = column + count == job.pitch ? 0 : column + count;
    at += count;
  }
}

// `part` is 0 for the values, and 1 for the indices.
extern "C" void top_k_give(Work *__restrict work, Output object, int32_t part) {
  const uint8_t *from = work->results[part] + IRON_RESULT_BYTES * work->job.given[part]++;
  IRON_PIPELINE (i, IRON_RESULT_BYTES / 64)
    copy<64>(object + 64 * i, from + 64 * i);
}
