// The two products of attention: queries times keys, and weights times values.
#include <iron/attention.h>
#include <iron/row_tiles.h>

#ifdef IRON_TWINS
#include <twins/attention.hpp>
#endif

using namespace iron;

namespace {

// An object's place in its span.
IRON_INLINE unsigned count_up(int32_t &count) {
  count = limited(count + 1, 1, kSpan);
  return count - 1;
}

// The core's part of an object, as rows of bf16 kPitch apart.
IRON_INLINE const uint8_t *rows_of(Input object, Work &work, Positions seen) {
  const Job &job = work.job;
  const uint8_t *from = object + (job.first * kSlab + (kByHead ? job.sharer * kHeads : 0)) * kHeadBytes;
  if constexpr (!kStaged)
    return from;
  const auto junk = aie::mask<kLanes>::from_uint32(kSize % 32 ? ~0u << kSize % 32 : 0);
  from += seen.first * kSlab * kHeadBytes;
  IRON_NO_UNROLL
  for (unsigned j = seen.first; j < seen.end; ++j, from += kSlab * kHeadBytes) {
    uint8_t *to = work.staged + j * kPitch;
    IRON_NO_UNROLL
    for (unsigned i = 0; i < job.heads * (kDepth / 32); ++i) {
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

using TileProduct = aie::mmul<4, 8, 8, bfloat16, bfloat16>;

// Gives the place of each value row in a cell. Junk times a weight of zero may be NaN, so the last row
// that is seen stands in for all others. The places of those before the first wrap round, and so are past it.
IRON_INLINE auto rows_seen(const uint8_t *values, Positions seen, unsigned cell) {
  const unsigned skipped = seen.first % 8, last = (seen.end - 1 - seen.first) * kPitch;
  values += seen.first * kPitch;
  return [=](unsigned k) IRON_ALWAYS { return values + at_most((8 * cell + k - skipped) * kPitch, last); };
}

#ifdef IRON_ATTENTION_TWINS
using twins::score_wide, twins::weigh;
#else
#if __AIE_ARCH__ == 20
IRON_INLINE void store_rows(uint8_t *to, unsigned pitch, const TileProduct &tile) {
  const Sum sum = tile.to_accum();
  IRON_UNROLL
  for (unsigned i = 0; i < 4; ++i)
    store(to + pitch * i, sum.extract<8>(i).to_vector<float>());
}

// AIE2 has a unit for tiles of bf16, which is several times faster than its lanes. This scores 8 positions
// for 16 queries at a time.
IRON_INLINE void score_wide(Input keys, Input queries, Output cells) {
  IRON_NO_UNROLL
  for (unsigned row = 0; row < kRows; row += 16) {
    TileProduct sums[4]; // by 4 positions, and then by 8 queries
    IRON_UNROLL
    for (TileProduct &sum : sums)
      sum = aie::zeros<accfloat, kLanes>();
    const uint8_t *q = queries + 2 * row;
    IRON_NO_UNROLL
    for (unsigned limb = 0; limb < kLimbs; ++limb) {
      IRON_PIPELINE (d, kDepth / 16) {
        const auto key_tiles = two_tiles(keys + 32 * d, kPitch);
        IRON_UNROLL
        for (const auto &key_tile : key_tiles.of) {
          const auto query_tiles = two_tiles(q, 2 * kRows);
          IRON_UNROLL
          for (unsigned i = 0; i < 4; ++i)
            sums[i].mac(as_bf16(key_tile.extract<kLanes>(i / 2)), query_tiles.of[i % 2].cast_to<bfloat16>());
          q += 16 * kRows;
        }
      }
    }
    uint8_t *to = cells + row / 32 * sizeof(Work::cells[0]) + 4 * (row % 32);
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      store_rows(to + 512 * (i / 2) + 32 * (i % 2), 128, sums[i]);
  }
}

// Four queries' weights, times N columns of the values that they see.
template <unsigned N> IRON_INLINE void weigh_columns(Input values, Input weights, Output to, Positions seen) {
  TileProduct sums[N / 8];
  IRON_UNROLL
  for (unsigned j = 0; j < N / 8; ++j) {
    const auto row = [=](unsigned i) IRON_ALWAYS { return load<float, 8>(to + 4 * kDepth * i + 32 * j); };
    sums[j] = TileProduct(aie::concat(row(0), row(1), row(2), row(3)));
  }
  weights += seen.first / 8 * 64 * kCell;
  IRON_LOOP (cell, (seen.end + 7) / 8 - seen.first / 8) {
    const Bf16 shares = load<bfloat16>(weights + 64 * kCell * cell);
    IRON_UNROLL
    for (unsigned j = 0; j < N / 8; j += 2) {
      const auto tiles = two_tiles(rows_seen(values + 16 * j, seen, cell));
      sums[j].mac(shares, tiles.of[0].template cast_to<bfloat16>());
      sums[j + 1].mac(shares, tiles.of[1].template cast_to<bfloat16>());
    }
  }
  IRON_UNROLL
  for (unsigned j = 0; j < N / 8; ++j)
    store_rows(to + 32 * j, 4 * kDepth, sums[j]);
}
#else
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

// Four queries' weights, times N columns of the values that they see.
template <unsigned N> IRON_INLINE void weigh_columns(Input values, Input weights, Output to, Positions seen) {
  aie::accum<accfloat, N> sums[4];
  IRON_UNROLL
  for (unsigned i = 0; i < 4; ++i)
    sums[i] = aie::accum<accfloat, N>(load<float, N>(to + 4 * kDepth * i));
  weights += seen.first / 8 * 64 * kCell;
  IRON_LOOP (cell, (seen.end + 7) / 8 - seen.first / 8)
    add_terms(sums, weights + 64 * kCell * cell, 16, rows_seen(values, seen, cell));
  IRON_UNROLL
  for (unsigned i = 0; i < 4; ++i)
    store(to + 4 * kDepth * i, sums[i].template to_vector<float>());
}
#endif

IRON_INLINE void weigh(Input values, Input weights, Output to, Positions seen) {
  constexpr unsigned N = kDepth % 64 ? 32 : 64;
  IRON_NO_UNROLL
  for (unsigned d = 0; d < kDepth; d += N)
    weigh_columns<N>(values + 2 * d, weights, to + 4 * d, seen);
}
#endif

// A few queries are the rows of a matrix product, for which a grain of keys is transposed, 8 at a time.
IRON_INLINE void turn(Input keys, Output turned) {
  constexpr unsigned kParts = kDepth / 32;
  IRON_PIPELINE (i, kGrain / 8 * kParts) {
    Bits tiles[8];
    IRON_UNROLL
    for (unsigned j = 0; j < 8; ++j)
      tiles[j] = load<int16_t>(keys + (i / kParts * 8 + j) * kPitch + i % kParts * 64);
    transpose(tiles);
    IRON_UNROLL
    for (unsigned j = 0; j < 8; ++j)
      store(turned + 512 * i + 64 * j, tiles[j]);
  }
}

// Scores `Quads` times 4 queries. Each sum has its terms in the order that `score_wide` has them.
template <unsigned Quads> IRON_INLINE void score_narrow(Input turned, Input queries, Output cells) {
  constexpr unsigned kCells = kGrain / 8, kTiles = kDepth / 8;
  TileProduct sums[Quads * kCells];
  IRON_UNROLL
  for (auto &sum : sums)
    sum = aie::zeros<accfloat, kLanes>();
  IRON_NO_UNROLL
  for (unsigned limb = 0; limb < kLimbs; ++limb, queries += 2 * kHeads * kRows * kDepth) {
    IRON_PIPELINE (tile, kTiles) {
      Bf16 rows[Quads];
      IRON_UNROLL
      for (unsigned quad = 0; quad < Quads; ++quad)
        rows[quad] = load<bfloat16>(queries + 64 * (quad * kTiles + tile));
      IRON_UNROLL
      for (unsigned cell = 0; cell < kCells; ++cell) {
        const auto columns = load<bfloat16, 64>(turned + 128 * (cell * kTiles + tile));
        IRON_UNROLL
        for (unsigned quad = 0; quad < Quads; ++quad)
          sums[quad * kCells + cell].mac(rows[quad], columns);
      }
    }
  }
  IRON_UNROLL
  for (unsigned i = 0; i < Quads * kCells; ++i)
    store_sum(cells + i / kCells * sizeof(Work::cells[0]) + i % kCells * 128, sums[i].to_accum());
}

// Sums neighbouring lanes: a's fill the first half of the result, and b's the second.
IRON_INLINE Sum fold(const Sum &a, const Sum &b) {
  const auto [even, odd] = aie::interleave_unzip(as_words(a), as_words(b), 1);
  return aie::add(as_sum(even), as_sum(odd));
}

// Scores 4 queries at 8 positions, neither of them rearranged. Five rounds of folding leave a lane for each.
IRON_INLINE void score_dots(Input keys, Input queries, Output folded, Output cell) {
  IRON_NO_UNROLL
  for (unsigned part = 0; part < 8; ++part) {
    const uint8_t *query = queries + part / 2 * 2 * kDepth, *four = keys + part % 2 * 4 * kPitch;
    aie::accum<accfloat, 64> sums[4];
    IRON_UNROLL
    for (auto &sum : sums)
      sum = aie::zeros<accfloat, 64>();
    IRON_NO_UNROLL
    for (unsigned limb = 0; limb < kLimbs; ++limb, query += 2 * kHeads * kRows * kDepth) {
      IRON_PIPELINE (d, kDepth / 64) {
        const auto values = load<bfloat16, 64>(query + 128 * d);
        IRON_UNROLL
        for (unsigned key = 0; key < 4; ++key)
          sums[key] = aie::mac(sums[key], values, load<bfloat16, 64>(four + key * kPitch + 128 * d));
      }
    }
    const auto halved = [&](unsigned key) IRON_ALWAYS {
      return aie::add(sums[key].extract<32>(0), sums[key].extract<32>(1));
    };
    store_sum(folded + 128 * part, fold(fold(halved(0), halved(1)), fold(halved(2), halved(3))));
  }
  const auto two = [&](unsigned i) IRON_ALWAYS {
    return fold(load_sum(folded + 256 * i), load_sum(folded + 256 * i + 128));
  };
  store_sum(cell, fold(fold(two(0), two(1)), fold(two(2), two(3))));
}

IRON_INLINE void score_head(Work &work, const uint8_t *keys, unsigned head, unsigned cell) {
  uint8_t *turned = work.staged + kStagedBytes;
  keys += 2 * kDepth * head;
  if constexpr (!kDots)
    turn(keys, turned);
  const unsigned rows = work.job.live_rows();
  // AIE2P spreads out each operand of a product, which is cheaper for 8 queries at once. AIE2 does not.
  constexpr bool kPairs = __AIE_ARCH__ == 21 && kRows > 4 && !kDots;
  IRON_NO_UNROLL
  for (unsigned row = 0; row < rows; row += kPairs ? 8 : 4) {
    const uint8_t *queries = work.queries + 2 * kDepth * (head * kRows + row);
    uint8_t *cells = work.cells[vector_at(head, row)][cell];
    if constexpr (kDots)
      score_dots(keys, queries, turned, cells);
    else if (kPairs && row + 4 < rows)
      score_narrow<2>(turned, queries, cells);
    else
      score_narrow<1>(turned, queries, cells);
  }
}

} // namespace

extern "C" void attention_score(Input object, Work *__restrict work) {
  const Modes modes;
  const unsigned number = count_up(work->job.scored), heads = work->job.live_heads();
  const Positions seen = seen_by(*work, 0, kRows, number), grains = seen.in_grains();
  if (seen.empty())
    return;
  const uint8_t *keys = rows_of(object, *work, seen);
  IRON_NO_UNROLL
  for (unsigned j = grains.first; j < grains.end; j += kGrain) {
    const unsigned cell = (number * kShare + j) / 8;
    IRON_NO_UNROLL
    for (unsigned head = 0; head < heads; ++head) {
      if constexpr (kWide)
        score_wide(keys + j * kPitch, work->queries, work->cells[0][cell]);
      else
        score_head(*work, keys + j * kPitch, head, cell);
    }
  }
}

extern "C" void attention_weigh(Input object, Work *__restrict work) {
  const Modes modes;
  Job &job = work->job;
  const unsigned number = count_up(job.weighed);
  if (const Positions all = seen_by(*work, 0, kRows, number); !all.empty()) {
    const uint8_t *values = rows_of(object, *work, all);
    for_rows<4>(job, [&](unsigned head, unsigned row) IRON_ALWAYS {
      const Positions seen = seen_by(*work, row, 4, number);
      const uint8_t *weights =
          work->cells[vector_at(head, row)][0] + 16 * (number * kShare / 8 * kDown + row % kDown);
      if (!seen.empty())
        weigh(values + 2 * head * kDepth, weights, work->sums[head * kRows + row], seen);
    });
  }
  if (job.weighed == job.scored) {
    job.start += job.scored * job.stride;
    job.scored = job.weighed = 0;
  }
}
