// The two products of attention: queries times keys, and weights times values.
#if IRON_PIECE == IRON_HEADS * IRON_GROUP // one token streams through the cache
#define IRON_READS_AHEAD 16384
#endif
#include <iron/attention.h>

using namespace iron;

namespace {

// An object's place in its span.
IRON_INLINE unsigned count_up(int32_t &count) {
  count = limited(count + 1, 1, kSpan);
  return count - 1;
}

// The core's part of an object, as rows of bf16 kPitch apart.
IRON_INLINE const uint8_t *rows_of(Input object, Work &work, unsigned live) {
  const Job &job = work.job;
  const uint8_t *from = object + (job.first * kSlab + (kByHead ? job.sharer * kHeads : 0)) * kHeadBytes;
  if constexpr (!kStaged)
    return from;
  const auto junk = aie::mask<kLanes>::from_uint32(kSize % 32 ? ~0u << kSize % 32 : 0);
  IRON_NO_UNROLL
  for (unsigned j = 0; j < live; ++j, from += kSlab * kHeadBytes) {
    uint8_t *to = work.staged + j * kPitch;
    IRON_NO_UNROLL
    for (unsigned i = 0; i < job.heads * kDepth / 32; ++i) {
      Bits bits;
      if constexpr (kCache == kBf16) {
        bits = load<int16_t>(from + 64 * i);
      } else {
        const Decoded code = decode<kCache>(from + 32 * i);
        bits = with_sign(code.high, code.sign);
      }
      store(to + 64 * i,
            kSize != kDepth && (i + 1) % (kDepth / 32) == 0 ? aie::select(bits, i16(0), junk) : bits);
    }
  }
  return work.staged;
}

// The sums gain 8 terms each: the same 8 vectors, times factors of the sum's own.
template <unsigned N, unsigned Count, class Term>
IRON_INLINE void add_terms(aie::accum<accfloat, N> (&sums)[Count], const uint8_t *factors, unsigned pitch,
                           Term term) {
  IRON_UNROLL
  for (unsigned k = 0; k < 8; k += 4) {
    const auto a = load<bfloat16, N>(term(k)), b = load<bfloat16, N>(term(k + 1));
    const auto c = load<bfloat16, N>(term(k + 2)), d = load<bfloat16, N>(term(k + 3));
    IRON_UNROLL
    for (unsigned i = 0; i < Count; ++i)
      sums[i] = aie::accumulate<N>(sums[i], load<bfloat16, 8>(factors + i * pitch), k, a, b, c, d);
  }
}

// Many queries lie across the lanes, so the keys are used as they come.
IRON_INLINE void score_wide(Input keys, Input queries, Output cells) {
  constexpr unsigned N = kRows % 64 ? 32 : 64, kKeys = 256 / N;
  IRON_NO_UNROLL
  for (unsigned block = 0; block < kRows / 32; ++block) {
    const unsigned row = block * kKeys / 8 * N, j = block * kKeys % 8;
    aie::accum<accfloat, N> sums[kKeys];
    IRON_UNROLL
    for (auto &sum : sums)
      sum = aie::zeros<accfloat, N>();
    const uint8_t *q = queries + 2 * row;
    IRON_NO_UNROLL
    for (unsigned limb = 0; limb < kLimbs; ++limb) {
      IRON_PIPELINE (d, kDepth / 8) {
        add_terms(sums, keys + j * kPitch + 16 * d, kPitch,
                  [&](unsigned k) IRON_ALWAYS { return q + 2 * kRows * k; });
        q += 16 * kRows;
      }
    }
    IRON_UNROLL
    for (unsigned i = 0; i < 8; ++i)
      store_sum(cells + (row / 32 + i / kKeys) * sizeof(Work::cells[0]) + 128 * (j + i % kKeys),
                sums[i % kKeys].template extract<32>(i / kKeys));
  }
}

// A few queries are the rows of a matrix product, for which the keys are transposed.
IRON_INLINE void score_narrow(Input keys, Input queries, Output cells) {
  constexpr unsigned kChains = kVectors == kHeads ? 2 : 1, kQuads = kWide ? 1 : kRows / 4;
  aie::mmul<4, 8, 8, bfloat16, bfloat16> sums[kQuads][kChains];
  IRON_UNROLL
  for (unsigned i = 0; i < kQuads * kChains; ++i)
    sums[i / kChains][i % kChains] = aie::zeros<accfloat, kLanes>();
  IRON_NO_UNROLL
  for (unsigned d = 0; d < kDepth; d += 32) {
    Bits tiles[8];
    IRON_UNROLL
    for (unsigned j = 0; j < 8; ++j)
      tiles[j] = load<int16_t>(keys + j * kPitch + 2 * d);
    transpose(tiles);
    IRON_PIPELINE (limb, kLimbs) {
      const uint8_t *q = queries + 2 * limb * kHeads * kRows * kDepth + 8 * d;
      IRON_UNROLL
      for (unsigned tile = 0; tile < 4; ++tile) {
        const auto columns = aie::concat(tiles[2 * tile], tiles[2 * tile + 1]).cast_to<bfloat16>();
        IRON_UNROLL
        for (unsigned quad = 0; quad < kQuads; ++quad)
          sums[quad][tile % kChains].mac(load<bfloat16>(q + 8 * kDepth * quad + 64 * tile), columns);
      }
    }
  }
  IRON_UNROLL
  for (unsigned quad = 0; quad < kQuads; ++quad) {
    const Sum last = sums[quad][kChains - 1].to_accum();
    store_sum(cells + sizeof(Work::cells[0]) * quad,
              kChains == 1 ? last : aie::add(sums[quad][0].to_accum(), last));
  }
}

// Four queries' weights, times N columns of the values.
template <unsigned N> IRON_INLINE void weigh(Input values, Input weights, Output to, unsigned live) {
  aie::accum<accfloat, N> sums[4];
  IRON_UNROLL
  for (unsigned i = 0; i < 4; ++i)
    sums[i] = aie::accum<accfloat, N>(load<float, N>(to + 4 * kDepth * i));
  // Junk times a weight of zero may be NaN, so the last real row stands in for those after it.
  const unsigned last = (live - 1) * kPitch;
  IRON_LOOP (cell, (live + 7) / 8)
    add_terms(sums, weights + 64 * kCell * cell, 16,
              [&](unsigned k) IRON_ALWAYS { return values + at_most((8 * cell + k) * kPitch, last); });
  IRON_UNROLL
  for (unsigned i = 0; i < 4; ++i)
    store(to + 4 * kDepth * i, sums[i].template to_vector<float>());
}

} // namespace

extern "C" void attention_score(Input object, Work *__restrict work) {
  const Modes modes;
  const unsigned number = count_up(work->job.scored), live = live_in(work->job, number),
                 heads = work->job.heads;
  const uint8_t *keys = rows_of(object, *work, live);
  IRON_NO_UNROLL
  for (unsigned j = 0; j < live; j += 8) {
    const unsigned cell = (number * kShare + j) / 8;
    IRON_NO_UNROLL
    for (unsigned head = 0; head < heads; ++head) {
      if constexpr (kWide)
        score_wide(keys + j * kPitch, work->queries, work->cells[0][cell]);
      else
        score_narrow(keys + j * kPitch + 2 * kDepth * head, work->queries + 2 * kRows * kDepth * head,
                     work->cells[head * kRows / 4][cell]);
    }
  }
}

extern "C" void attention_weigh(Input object, Work *__restrict work) {
  const Modes modes;
  constexpr unsigned N = kDepth % 64 ? 32 : 64;
  Job &job = work->job;
  const unsigned number = count_up(job.weighed), live = live_in(job, number), rows = live ? job.rows : 0;
  const uint8_t *values = rows_of(object, *work, live);
  IRON_NO_UNROLL
  for (unsigned row = 0; row < rows; row += 4) {
    const uint8_t *weights = work->cells[row / kDown][0] + 16 * (number * kShare / 8 * kDown + row % kDown);
    IRON_NO_UNROLL
    for (unsigned d = 0; d < kDepth; d += N)
      weigh<N>(values + 2 * (row / kRows * kDepth + d), weights, work->sums[row] + 4 * d, live);
  }
  if (job.weighed == job.scored) {
    job.done += job.scored;
    job.scored = job.weighed = 0;
  }
}
