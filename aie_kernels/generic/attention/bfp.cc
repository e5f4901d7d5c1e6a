// Causal attention in block floats, for a block of tokens, on the cores of AIE2P's GEMM.
//
// A core holds bands of 8 queries, and the keys of one head pass by in spans. Queries and keys are each two
// blocks, the value and what it left over, so that scores keep about 14 bits.
//
// Eight positions' values share an exponent. A query must not depend on the positions after it, so it weighs
// its own eight in bf16. So it does the first eight, where a model may park most of the weight.
#include <iron/bfp.h>
#include <iron/softmax.h>

using namespace iron;

namespace {

constexpr unsigned kSize = IRON_SIZE, kHeadBytes = 2 * kSize, kColumns = kSize / 8; // tiles across a head
constexpr unsigned kObject = IRON_OBJECT;                                           // of queries or values
constexpr unsigned kBands = 512 / kSize, kQueries = 8 * kBands;
constexpr unsigned kTiles = 256 / kSize, kSpan = 8 * kTiles; // of positions. Keys take two objects a span.
constexpr unsigned kSumsBytes = 256, kPairsBytes = 2 * kColumns * kBfpTileBytes;

constexpr int kMostPower = 48;       // Inputs saturate here, so that no product overflows.
constexpr int32_t kMargin = bits(8); // A top moves only when a weight would pass 256.

using Product = aie::mmul<8, 8, 8, bfp16ebs8, bfp16ebs8>;
using WideSum = aie::accum<accfloat, 64>;
using WideBf16 = aie::vector<bfloat16, 64>;

// The first words are those of iron/operators/block_float_attention/design.py.
struct Job {
  int32_t position, tokens; // of the first token of all the cores, and how many there are
  int32_t group;            // queries of a token
  int32_t cores, columns;   // Tokens are dealt out to each core of each column in turn.
  int32_t factor;           // f32: what turns a product into a power of two
  // The rest is the core's own.
  int32_t member, own_position, queries;
  int32_t place, owner, kept; // while collecting: the place in a token, the core whose it is, and queries
  int32_t key_objects, start, given, unused;
};

struct alignas(64) Work {
  Job job;
  uint8_t turns[64]; // Which of the core's tokens each query belongs to.
  uint8_t queries[kBands][kPairsBytes], keys[kTiles][kPairsBytes];
  uint8_t values[kColumns / 4][4 * kTiles * kBfpTileBytes]; // [tile][column of four], each [value][position]
  uint8_t scores[1024], weights[320];
  uint8_t tops[kBands][kSumsBytes], totals[kBands][kSumsBytes];

  // The position of a band's row. Padding repeats the last query.
  IRON_INLINE int32_t position_of(unsigned band, unsigned row) const {
    return job.own_position + job.cores * job.columns * turns[(8 * band + row) % 64];
  }
  IRON_INLINE unsigned bands() const { return at_most((job.queries + 7) / 8, kBands); }
};
static_assert(sizeof(Job) == 64 && sizeof(Work) <= IRON_WORK_BYTES);

IRON_INLINE WideSum load_tile(const uint8_t *from) { return WideSum(load<float, 64>(from)); }
IRON_INLINE void store_tile(uint8_t *to, const WideSum &v) { store(to, v.to_vector<float>()); }
IRON_INLINE WideBf16 everywhere_bf16(int16_t pattern) {
  return aie::broadcast<int16_t, 64>(pattern).cast_to<bfloat16>();
}
IRON_INLINE WideBf16 limited(const aie::vector<int16_t, 64> &tile) {
  return within_bfp<power_of_two(kMostPower)>(tile).cast_to<bfloat16>();
}

// Turns 8 rows into pairs of tiles, after multiplying them by the sum of two limbs.
__attribute__((noinline)) void make_pairs(Input rows, Output pairs, int16_t high, int16_t low) {
  alignas(64) uint8_t tiles[kColumns][128];
  IRON_PIPELINE (part, kSize / 32) {
    const auto four = four_tiles(rows + 64 * part, kHeadBytes);
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      store(tiles[4 * part + i], four.of[i]);
  }
  BfpWriter out(as_bfp(pairs));
  IRON_PIPELINE (column, kColumns) {
    const WideBf16 x = limited(load<int16_t, 64>(tiles[column]));
    const WideSum scaled = aie::mac(aie::mul(x, everywhere_bf16(high)), x, everywhere_bf16(low));
    const BfpTile first = scaled.to_vector<bfp16ebs8>();
    out.push(first);
    out.push(aie::sub(scaled, WideSum(first)));
  }
}

IRON_INLINE void convert_values(Input rows, Work &work) {
  IRON_NO_UNROLL
  for (unsigned part = 0; part < kSize / 32; ++part) {
    BfpWriter out(as_bfp(work.values[part]));
    IRON_PIPELINE (tile, kTiles) {
      const auto four = four_tiles(rows + 8 * tile * kHeadBytes + 64 * part, kHeadBytes);
      IRON_UNROLL
      for (unsigned i = 0; i < 4; ++i)
        push_bf16<power_of_two(kMostPower)>(out, aie::transpose(four.of[i], 8, 8));
    }
  }
}

// Three sums take turns, since each can take a product only every third cycle.
IRON_INLINE void score(Input queries, Input keys, Output scores) {
  BfpReader key_tiles(as_bfp(keys));
  IRON_NO_UNROLL
  for (unsigned tile = 0; tile < kTiles; ++tile) {
    BfpReader query_tiles(as_bfp(queries));
    const WideSum zero = aie::zeros<accfloat, 64>();
    Product large(zero), left(zero), right(zero);
    IRON_PIPELINE (column, kColumns) {
      const BfpTile q = query_tiles.pop(), q_rest = query_tiles.pop();
      const BfpTile k = key_tiles.pop(), k_rest = key_tiles.pop();
      large.mac(q, aie::op_transpose(k));
      left.mac(q_rest, aie::op_transpose(k));
      right.mac(q, aie::op_transpose(k_rest));
    }
    store_tile(scores + kSumsBytes * tile,
               aie::add(large.to_accum(), aie::add(left.to_accum(), right.to_accum())));
  }
}

// Says which lanes of half a tile hold a position after their query's, and which are weighed in bf16.
struct Lanes {
  uint32_t hidden = 0, exact = 0;
};

IRON_INLINE Lanes lanes_of(const Work &work, unsigned band, unsigned half_tile) {
  const int32_t first = work.job.start + half_tile / 2 * 8;
  Lanes lanes;
  IRON_NO_UNROLL
  for (unsigned row = 0; row < 4; ++row) {
    const int32_t ahead = work.position_of(band, half_tile % 2 * 4 + row) - first;
    lanes.hidden |= (ahead < 0 ? 0xff : ahead < 8 ? 0xfe << ahead & 0xff : 0) << 8 * row;
    lanes.exact |= (first == 0 || unsigned(ahead) < 8 ? 0xff : 0) << 8 * row;
  }
  return lanes;
}

IRON_INLINE auto mask_of(uint32_t lanes) { return aie::mask<kLanes>::from_uint32(lanes); }

// Raises the tops of four queries where their scores call for it. The others' sums keep their bits.
IRON_INLINE void raise(const uint8_t *scores, uint8_t *tops, uint8_t *totals, uint8_t *sums) {
  Words peak = load<int32_t>(scores);
  IRON_NO_UNROLL
  for (unsigned tile = 1; tile < kTiles; ++tile)
    peak = larger(peak, load<int32_t>(scores + kSumsBytes * tile));
  peak = across<8>(peak, [](const Words &a, const Words &b) IRON_ALWAYS { return larger(a, b); });
  const Words old = load<int32_t>(tops);
  const Sum fall = aie::sub(as_sum(old), as_sum(peak));
  const auto moves = aie::lt(uint32_t(kSignBit | kMargin), as_words(fall).cast_to<uint32_t>());
  store(tops, aie::select(old, peak, moves));
  const Limbs<1> factor{narrow(exp2(fall))};
  IRON_PIPELINE (column, kColumns + 1) {
    uint8_t *at = column < kColumns ? sums + kSumsBytes * column : totals;
    const Words sum = load<int32_t>(at);
    store(at, aie::select(sum, as_words(product<1>(split<2>(as_sum(sum)), factor)), moves));
  }
}

IRON_INLINE bool passes_tops(const uint8_t *scores, const uint8_t *tops) {
  Words excess = aie::zeros<int32_t, kLanes>();
  IRON_PIPELINE (i, 2 * kTiles)
    excess = aie::max(excess, as_words(aie::sub(load_sum(scores + 128 * i), load_sum(tops + i % 2 * 128))));
  return !aie::lt(kMargin, excess).empty();
}

// Turns scores into weights of bf16, and adds those to the totals.
IRON_INLINE void soften(Input scores, Input tops, Output totals, Output weights) {
  IRON_PIPELINE (i, 2 * kTiles) {
    const Words below = as_words(aie::sub(load_sum(scores + 128 * i), load_sum(tops + i % 2 * 128)));
    // Negative floats order as their bits do, and all positive ones lie below them.
    const auto in_range = aie::min(below.cast_to<uint32_t>(), uint32_t(bits(-127)));
    store(weights + 64 * i, narrow(exp2_in_range(Sum(in_range.cast_to<float>()))));
  }
  WideSum total = load_tile(totals);
  IRON_PIPELINE (tile, kTiles)
    total = aie::mac(total, load<bfloat16, 64>(weights + 128 * tile), everywhere_bf16(kOne));
  store_tile(totals, total);
}

IRON_INLINE void weigh(Input weights, Work &work, Output sums) {
  {
    BfpWriter out(as_bfp(work.weights));
    IRON_PIPELINE (tile, kTiles)
      out.push(WideSum(limited(load<int16_t, 64>(weights + 128 * tile))));
  }
  BfpReader values(as_bfp(work.values[0]));
  IRON_PIPELINE (part, kSize / 32) {
    uint8_t *at = sums + 4 * kSumsBytes * part;
    const auto tile = [=](unsigned i) IRON_ALWAYS { return Product(load_tile(at + kSumsBytes * i)); };
    Product four[] = {tile(0), tile(1), tile(2), tile(3)};
    BfpReader blocks(as_bfp(work.weights));
    IRON_UNROLL
    for (unsigned turn = 0; turn < kTiles; ++turn) {
      const BfpTile weight = blocks.pop();
      IRON_UNROLL
      for (Product &each : four) {
        const BfpTile value = values.pop();
        each.mac(weight, aie::op_transpose(value));
      }
    }
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      store_tile(at + kSumsBytes * i, four[i].to_accum());
  }
}

// Weighs one tile in bf16. Junk times zero may be NaN, so the last real row stands in for those after it.
IRON_INLINE void weigh_exactly(Input weights, Input rows, unsigned last_row, Output spread, Output sums) {
  alignas(64) uint8_t by_position[128];
  store(by_position, aie::transpose(load<int16_t, 64>(weights), 8, 8));
  IRON_PIPELINE (row, 8)
    store(spread + 128 * row,
          aie::transpose(load<int16_t, 8>(by_position + 16 * row).grow_replicate<64>(), 8, 8));
  IRON_NO_UNROLL
  for (unsigned column = 0; column < kColumns; ++column) {
    WideSum sum = load_tile(sums + kSumsBytes * column);
    IRON_PIPELINE (row, 8) {
      const auto values = load<bfloat16, 8>(rows + at_most(row, last_row) * kHeadBytes + 16 * column);
      sum = aie::mac(sum, load<bfloat16, 64>(spread + 128 * row), values.grow_replicate<64>());
    }
    store_tile(sums + kSumsBytes * column, sum);
  }
}

IRON_INLINE void attend(const uint8_t *value_rows, Work &work, unsigned band, uint8_t *sums) {
  const int32_t start = work.job.start, end = work.job.position + work.job.tokens;
  const bool is_edge = start == 0 || work.position_of(band, 0) < start + int32_t(kSpan);
  alignas(64) uint8_t weights[128 * kTiles], exact[128 * kTiles];
  uint32_t exact_lanes[2 * kTiles];
  score(work.queries[band], work.keys[0], work.scores);
  IRON_NO_UNROLL
  for (unsigned i = 0; is_edge && i < 2 * kTiles; ++i) {
    const Lanes lanes = lanes_of(work, band, i);
    uint8_t *scores = work.scores + 128 * i;
    store(scores, aie::select(load<int32_t>(scores), kHidden, mask_of(lanes.hidden)));
    exact_lanes[i] = lanes.exact;
  }
  if (passes_tops(work.scores, work.tops[band])) {
    IRON_NO_UNROLL
    for (unsigned at = 0; at < kSumsBytes; at += 128)
      raise(work.scores + at, work.tops[band] + at, work.totals[band] + at, sums + at);
  }
  soften(work.scores, work.tops[band], work.totals[band], weights);
  IRON_NO_UNROLL
  for (unsigned i = 0; is_edge && i < 2 * kTiles; ++i) {
    const Bits all = load<int16_t>(weights + 64 * i);
    store(exact + 64 * i, aie::select(i16(0), all, mask_of(exact_lanes[i])));
    store(weights + 64 * i, aie::select(all, i16(0), mask_of(exact_lanes[i])));
  }
  weigh(weights, work, sums);
  IRON_NO_UNROLL
  for (unsigned tile = 0; is_edge && tile < kTiles; ++tile) {
    if (exact_lanes[2 * tile] | exact_lanes[2 * tile + 1])
      weigh_exactly(exact + 128 * tile, value_rows + 8 * tile * kHeadBytes, end - 1 - start - 8 * tile,
                    work.scores, sums);
  }
}

} // namespace

// The core is number `member` of the cores of its column.
extern "C" void bfp_attention_begin(Input command, Work *__restrict work, int32_t column, int32_t member) {
  copy<sizeof(Job)>(reinterpret_cast<uint8_t *>(work), command);
  Job &job = work->job;
  const int32_t first = column * job.cores + member, apart = job.cores * job.columns;
  job.member = member, job.own_position = job.position + first;
  job.queries = job.place = job.owner = job.kept = job.key_objects = job.start = job.given = 0;
  int32_t turn = 0, place = 0;
  IRON_NO_UNROLL
  for (unsigned query = 0; query < kQueries; ++query) {
    const bool is_real = first + turn * apart < job.tokens;
    work->turns[query] = turn - !is_real;
    job.queries += is_real;
    if (is_real && ++place == job.group)
      place = 0, ++turn;
  }
}

// Keeps the core's own queries, of an object of its column's. Until they are arranged they lie in the sums.
extern "C" void bfp_attention_collect(Input object, Work *__restrict work, Output sums) {
  Job &job = work->job;
  IRON_LOOP (row, kObject / kHeadBytes) {
    if (job.owner == job.member && unsigned(job.kept) < kQueries)
      copy<kHeadBytes>(sums + kHeadBytes * job.kept++, object + kHeadBytes * row);
    if (++job.place == job.group)
      job.place = 0, job.owner = job.owner + 1 == job.cores ? 0 : job.owner + 1;
  }
}

extern "C" void bfp_attention_arrange(Work *__restrict work, Output sums) {
  const Modes modes;
  const Limbs<2> factor = split<2>(as_sum(everywhere(work->job.factor)));
  IRON_LOOP (band, work->bands())
    make_pairs(sums + 8 * kHeadBytes * band, work->queries[band], as_bits(factor.limb[0])[0],
               as_bits(factor.limb[1])[0]);
  IRON_PIPELINE_AT_LEAST (4 * kColumns, i, at_least(work->bands(), 1) * 4 * kColumns)
    clear<64>(sums + 64 * i);
  IRON_PIPELINE (i, 2 * kBands) {
    store(work->tops[0] + 128 * i, everywhere(kNoTop));
    clear<128>(work->totals[0] + 128 * i);
  }
}

extern "C" void bfp_attention_keys(Input object, Work *__restrict work) {
  const Modes modes;
  const unsigned first = work->job.key_objects++ % 2 * kTiles / 2;
  IRON_LOOP (tile, kTiles / 2)
    make_pairs(object + 8 * kHeadBytes * tile, work->keys[first + tile], kOne, 0);
}

// Takes in one span. An object of values holds two.
extern "C" void bfp_attention_span(Input object, Work *__restrict work, Output sums) {
  const Modes modes;
  const uint8_t *rows = object + work->job.start % (2 * kSpan) * kHeadBytes;
  convert_values(rows, *work);
  IRON_LOOP (band, work->bands()) {
    if (work->job.start <= work->position_of(band, 7))
      attend(rows, *work, band, sums + band * kColumns * kSumsBytes);
  }
  work->job.start += kSpan;
}

// Gives the next 32 values of the results.
extern "C" void bfp_attention_give(Work *__restrict work, Input sums, Output result) {
  const Modes modes;
  if (work->job.given == 0) {
    IRON_LOOP (i, 2 * work->bands()) {
      uint8_t *totals = work->totals[0] + 128 * i;
      const Words total = across<8>(load<int32_t>(totals), [](const Words &a, const Words &b) IRON_ALWAYS {
        return as_words(aie::add(as_sum(a), as_sum(b)));
      });
      store_sum(totals, reciprocal(as_sum(total)));
    }
  }
  const unsigned piece = work->job.given++, query = piece / (kSize / 32) % kQueries;
  const unsigned band = query / 8, row = 32 * (query % 8);
  sums += (band * kColumns + piece % (kSize / 32) * 4) * kSumsBytes + row;
  const auto eight = [=](unsigned i) IRON_ALWAYS { return load<float, 8>(sums + kSumsBytes * i); };
  const Sum values(aie::concat(eight(0), eight(1), eight(2), eight(3)));
  const Sum inverse(load<float, 8>(work->totals[band] + row).grow_replicate<kLanes>());
  store(result, narrow(product<1>(split<2>(values), split<2>(inverse))));
}
