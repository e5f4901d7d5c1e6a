// The online softmax: products to weights, the merging of partial results, and the final division.
//
// A weight is 2^(factor * (product - top)). The top moves only when a weight would pass 256, so the sums are
// seldom rescaled, and each rescaling leaves little of the rounding errors of those before it.
#include <iron/attention.h>

using namespace iron;

namespace {

// From a product less its top to the power of two that is its weight, at least -127.
class Exponent {
  const Limbs<2> factor;
  const uint32_t floor;

public:
  IRON_INLINE explicit Exponent(const Scales &scales)
      : factor(limbs_of(scales.factor)), floor(scales.floor) {}

  // Negative floats order as their bits do, and all positive ones lie below them.
  IRON_INLINE Sum operator()(const Sum &difference) const {
    const auto bits = aie::min(as_words(difference).cast_to<uint32_t>(), floor);
    return wide::times(Sum(bits.cast_to<float>()), factor);
  }
};

IRON_INLINE Sum below(const Scales &scales, const Words &product, const Words &top) {
  return exp2_in_range(Exponent(scales)(aie::sub(as_sum(product), as_sum(top))));
}

IRON_INLINE void rescale(Output sums, const Table &factors) {
  IRON_NO_UNROLL
  for (unsigned row = 0; row < kDown; ++row, sums += 4 * kDepth) {
    const Bits factor = factors[row * kAcross];
    IRON_NO_UNROLL
    for (unsigned d = 0; factor[0] != kOne && d < kDepth; d += 32)
      store_sum(sums + 4 * d, product<1>(split<2>(load_sum(sums + 4 * d)), Limbs<1>{as_bf16(factor)}));
  }
}

// Raises the tops of a vector's queries where `count` vectors of products call for it. A query's result must
// not depend on the others', so where they do not, nothing changes.
__attribute__((noinline)) void raise(Work &work, unsigned v, const uint8_t *products, unsigned count) {
  const Scales &scales = work.scales[v * kDown / kRows];
  Words peak = load<int32_t>(products);
  IRON_NO_UNROLL
  for (unsigned i = 1; i < count; ++i)
    peak = larger(peak, load<int32_t>(products + 128 * i));
  peak = across<kAcross>(peak, [](const Words &a, const Words &b) IRON_ALWAYS { return larger(a, b); });
  const Words old = load<int32_t>(work.tops[v]);
  const auto moves = aie::lt(scales.margin, as_words(aie::sub(as_sum(peak), as_sum(old))));
  const Words top = aie::select(old, peak, moves);
  store(work.tops[v], top);
  const auto shrinks = moves & aie::neq(old, kNoTop);
  if (shrinks.empty())
    return;
  const Bf16 factor = narrow(below(scales, old, top));
  const Words total = load<int32_t>(work.totals[v]);
  const Sum shrunk = product<1>(split<2>(as_sum(total)), Limbs<1>{factor});
  store(work.totals[v], aie::select(total, as_words(shrunk), shrinks));
  Table factors;
  factors.set(aie::select(kOne, as_bits(factor), shrinks));
  rescale(work.sums[v * kDown], factors);
}

// Hides a cell's keys from the queries that do not see them. `key` is its first position.
IRON_INLINE void hide(Output cell, const int32_t *firsts, const int32_t *ends, int32_t key) {
  if constexpr (kWide) {
    const Words first = aie::load_v<kLanes>(firsts), end = aie::load_v<kLanes>(ends);
    IRON_PIPELINE (i, kCell) {
      const Words own = everywhere(key + i);
      const auto hidden = aie::lt(own, first) | aie::ge(own, end);
      store(cell + 128 * i, aie::select(load<int32_t>(cell + 128 * i), kHidden, hidden));
    }
  } else {
    uint32_t seen = 0;
    IRON_NO_UNROLL
    for (unsigned row = 0; row < 4; ++row) {
      const uint32_t before_end = (1u << limited(ends[row] - key, 0, 8)) - 1;
      seen |= (before_end & ~0u << limited(firsts[row] - key, 0, 8)) << 8 * row;
    }
    store(cell, aie::select(load<int32_t>(cell), kHidden, aie::mask<kLanes>::from_uint32(~seen)));
  }
}

// The vectors in a grain of positions.
constexpr unsigned kTurns = kGrain / 8 * kCell;

// Turns each product x into tanh(x), as (1 - e) / (1 + e) with e = 2^-(slope * |x|). One that is not finite
// becomes NaN.
IRON_INLINE void cap(uint8_t *products, unsigned count, const Limbs<2> &slope) {
  IRON_PIPELINE_AT_LEAST (kTurns, i, count) {
    const Sum x = load_sum(products + 128 * i);
    const Words power = as_words(product<1>(split<2>(x), slope));
    const auto is_negative = aie::lt(power, 0);
    const Words falling = aie::select(aie::add(power, kSignBit), power, is_negative);
    const Sum e = as_sum(wide::exp2(clamp<-40, 1>(as_sum(falling))));
    const Words size = wide::quotient(aie::sub(one(), e), aie::add(one(), e));
    const Words y = aie::select(size, aie::add(size, kSignBit), is_negative);
    store_sum(products + 128 * i, aie::add(as_sum(y), aie::sub(x, x)));
  }
}

// How far do products pass their tops? `Exponent` may lose a NaN, so here one reaches the total.
IRON_INLINE Words survey(Work &work, unsigned v, const uint8_t *products, unsigned count) {
  const Sum top = load_sum(work.tops[v]);
  Sum all = aie::zeros<accfloat, kLanes>();
  Words excess = aie::zeros<int32_t, kLanes>();
  IRON_PIPELINE_AT_LEAST (kTurns, i, count) {
    const Sum product = load_sum(products + 128 * i);
    all = aie::add(all, product);
    excess = aie::max(excess, as_words(aie::sub(product, top)));
  }
  store_sum(work.totals[v], aie::add(load_sum(work.totals[v]), aie::sub(all, all)));
  return excess;
}

// Sums the weights as they were rounded: first those at each of a cell's 8 places, and then the 8 sums in
// pairs. It also puts each query's 8 weights side by side.
IRON_INLINE Sum total(uint8_t *weights, unsigned cells) {
  Sum sums[kCell];
  IRON_UNROLL
  for (Sum &sum : sums)
    sum = aie::zeros<accfloat, kLanes>();
  IRON_PIPELINE_AT_LEAST (kGrain / 8, cell, cells) {
    IRON_UNROLL
    for (unsigned i = 0; i < kCell; ++i)
      sums[i] = aie::mac(sums[i], load<bfloat16>(weights + 64 * (kCell * cell + i)), constant<kOne>());
  }
  IRON_UNROLL
  for (unsigned i = 0; i + 1 < kCell; ++i) // each pair's sum takes the place of a sum that has been used
    sums[i] = aie::add(sums[2 * i % kCell], sums[(2 * i + 1) % kCell]);
  if constexpr (kWide) {
    IRON_LOOP (cell, cells) {
      Bits rows[8];
      IRON_UNROLL
      for (unsigned i = 0; i < 8; ++i)
        rows[i] = load<int16_t>(weights + 512 * cell + 64 * i);
      transpose(rows);
      IRON_UNROLL
      for (unsigned i = 0; i < 8; ++i)
        store(weights + 512 * cell + 64 * i, rows[i]);
    }
    return sums[kCell - 2];
  }
  const auto add = [](const Words &a, const Words &b)
                       IRON_ALWAYS { return as_words(aie::add(as_sum(a), as_sum(b))); };
  return as_sum(across<kAcross>(as_words(sums[0]), add));
}

// Turns the products of one vector's queries into weights, at the positions of this span that any sees.
IRON_INLINE void soften(Work &work, unsigned head, unsigned row) {
  const Positions seen = seen_by(work, row, kDown, 0, work.job.scored), grains = seen.in_grains();
  if (seen.empty())
    return;
  const unsigned v = vector_at(head, row), first = grains.first / 8, cells = grains.end / 8 - first;
  uint8_t *products = work.cells[v][first], *weights = work.cells[v][0] + 64 * kCell * first;
  const unsigned count = cells * kCell;
  if (kHasCap && work.job.cap)
    cap(products, count, limbs_of(work.scales[head].slope));
  const int32_t *firsts = work.firsts + row, *ends = work.ends + row;
  const int32_t start = work.job.start, all_first = firsts[kDown - 1], all_end = ends[0];
  IRON_NO_UNROLL
  for (unsigned cell = first; cell < first + cells; ++cell) {
    if (const int32_t key = start + 8 * cell; key < all_first || key + 8 > all_end)
      hide(work.cells[v][cell], firsts, ends, key);
  }
  // Several short loops, since neither the chip's compiler nor a CPU overlaps the turns of a long one.
  if (!aie::lt(work.scales[head].margin, survey(work, v, products, count)).empty())
    raise(work, v, products, count);
  const Exponent exponent(work.scales[head]);
  const Sum top = load_sum(work.tops[v]);
  IRON_PIPELINE_AT_LEAST (kTurns, i, count)
    store_sum(products + 128 * i, exponent(aie::sub(load_sum(products + 128 * i), top)));
  IRON_PIPELINE_AT_LEAST (kTurns, i, count)
    store(weights + 64 * i, narrow(wide::rough_exp2(load_sum(products + 128 * i))));
  store_sum(work.totals[v], aie::add(load_sum(work.totals[v]), total(weights, cells)));
}

// A query's lanes all hold its total, but for a NaN, whose bits are more than any total's.
IRON_INLINE Words whole_total(const Work &work, unsigned v) {
  return across<kAcross>(load<int32_t>(work.totals[v]), [](const Words &a, const Words &b) IRON_ALWAYS {
    return aie::max(a.cast_to<uint32_t>(), b.cast_to<uint32_t>()).cast_to<int32_t>();
  });
}

// Gives each of a vector's lanes the word of its row.
IRON_INLINE Words by_row(const int32_t *words) {
  if constexpr (kWide)
    return aie::load_v<kLanes>(words);
  Words lanes = everywhere(words[0]);
  IRON_NO_UNROLL
  for (unsigned row = 1; row < 4; ++row)
    lanes = aie::select(lanes, everywhere(words[row]), aie::mask<kLanes>::from_uint32(~0u << 8 * row));
  return lanes;
}

// A sink is the score of a further key, whose value is zero. One of minus infinity changes no bit.
IRON_INLINE Sum with_sinks(const Words &total, const Words &sinks, const Sum &top, const Scales &scales) {
  const Sum score = wide::scaled(clamp<-(1 << 30), (1 << 30)>(as_sum(sinks)), 1.44269504f);
  const Sum power = aie::sub(score, product<1>(split<2>(top), limbs_of(scales.factor)));
  const Words sum = as_words(aie::add(as_sum(total), exp2_in_range(clamp<-126, 99>(power))));
  const auto is_nan =
      aie::lt(kInfinite, sinks) | aie::lt(uint32_t(kMinusInfinity), sinks.cast_to<uint32_t>());
  return as_sum(aie::select(aie::select(total, sum, aie::neq(sinks, kMinusInfinity)), kUndefined, is_nan));
}

// Follows the last key: works out what the sums of one vector's queries are to be multiplied by.
IRON_INLINE void invert_totals(Work &work, unsigned head, unsigned row) {
  const unsigned v = vector_at(head, row);
  const Scales &scales = work.scales[head];
  Sum total = as_sum(whole_total(work, v));
  if constexpr (kHasSinks)
    total = with_sinks(as_words(total), by_row(work.sinks + v * kDown), load_sum(work.tops[v]), scales);
  const Limbs<2> inverse = split<2>(product<1>(split<2>(reciprocal(total)), split_word(scales.value)));
  store_halves(work.cells[v][0], as_bits(inverse.limb[0]));
  store_halves(work.cells[v][0] + 64, as_bits(inverse.limb[1]));
}

} // namespace

extern "C" void attention_softmax(Work *__restrict work) {
  const Modes modes;
  for_rows<kDown>(work->job, [&](unsigned head, unsigned row) IRON_ALWAYS { soften(*work, head, row); });
}

// Gives the next piece of the results. A token's last ones, which no report follows, have no padding.
extern "C" void attention_divide(Work *__restrict work, Output result) {
  const Modes modes;
  Job &job = work->job;
  if (job.given == 0)
    for_rows<kDown>(job, [&](unsigned head, unsigned row) IRON_ALWAYS { invert_totals(*work, head, row); });
  const unsigned first = at_most(job.given++ * kRun, kGroup - kRun), count = job.live_heads() * kRun;
  const unsigned last_lanes = kRagged && !job.reports ? kSize + 32 - kDepth : 32;
  IRON_NO_UNROLL
  for (unsigned i = 0, offset = 0; i < count; ++i) {
    const unsigned row = i / kRun * kRows + first + i % kRun;
    const auto *limbs = reinterpret_cast<const int16_t *>(work->cells[row / kDown]) + row % kDown * kAcross;
    const Limbs<2> inverse{spread(limbs[0]), spread(limbs[kLanes])};
    IRON_PIPELINE (d, kDepth / 32) {
      const Bf16 values = narrow(product<1>(split<2>(load_sum(work->sums[row] + 128 * d)), inverse));
      const unsigned lanes = d + 1 == kDepth / 32 ? last_lanes : 32;
      if constexpr (kRagged)
        store_run(result, offset, as_bits(values), lanes);
      else
        store(result + offset, values);
      offset += 2 * lanes;
    }
  }
}

#if IRON_MERGES

// Follows a partial result: for each 4 queries, their tops and then their totals, each twice.
extern "C" void attention_report(Work *__restrict work, Output report) {
  Job &job = work->job;
  const unsigned first = (job.given++ - job.pieces) * (kResult / 64);
  const unsigned end = at_most(first + kResult / 64, vector_at(job.heads, 0));
  IRON_NO_UNROLL
  for (unsigned v = first; v < end; ++v) {
    const auto both =
        aie::concat(aie::filter_even(load<int32_t>(work->tops[v])), aie::filter_even(whole_total(*work, v)));
    store(report + 64 * (v - first), aie::filter_even(both));
  }
}

// Takes in a partial result, as a value whose weight is its total.
extern "C" void attention_merge(Work *__restrict work) {
  const Modes modes;
  Job &job = work->job;
  const auto doubled = [](const aie::vector<int32_t, 16> &v) IRON_ALWAYS {
    const auto [low, high] = aie::interleave_zip(v, v, 1);
    return aie::concat(low, high);
  };
  const auto merge = [&](unsigned head, unsigned first) IRON_ALWAYS {
    const unsigned v = vector_at(head, first);
    const Words both = doubled(load<int32_t, 16>(work->queries + job.pieces * kResult + 64 * v));
    const Words tops = doubled(both.extract<16>(0)), totals = doubled(both.extract<16>(1));
    store(work->cells[v][0], tops);
    raise(*work, v, work->cells[v][0], 1);
    const Sum share = below(work->scales[head], tops, load<int32_t>(work->tops[v]));
    const Limbs<2> weight = split<2>(product<1>(split<2>(share), split<2>(as_sum(totals))));
    store_sum(work->totals[v], add_product<1>(load_sum(work->totals[v]), weight, Limbs<1>{constant<kOne>()}));
    const LimbTable<2> weights(weight);
    IRON_NO_UNROLL
    for (unsigned row = first; row < at_most(first + 4, job.rows); ++row) {
      const Limbs<2> own = weights[row % 4 * 8];
      const uint8_t *part = work->queries + 2 * kDepth * arrival_of(head, row);
      uint8_t *sums = work->sums[head * kRows + row];
      IRON_PIPELINE (d, kDepth / 32)
        store_sum(sums + 128 * d,
                  add_product<1>(load_sum(sums + 128 * d), own, Limbs<1>{load<bfloat16>(part + 64 * d)}));
    }
  };
  for_rows<4>(job, merge);
  job.kept = 0;
  job.next = -1;
}

#endif
