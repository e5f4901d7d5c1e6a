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
  IRON_INLINE explicit Exponent(const Job &job)
      : factor{spread(job.factor[0]), spread(job.factor[1])}, floor(job.floor) {}

  // Negative floats order as their bits do, and all positive ones lie below them.
  IRON_INLINE Sum operator()(const Sum &difference) const {
    const auto bits = aie::min(as_words(difference).cast_to<uint32_t>(), floor);
    return product<1>(split<2>(Sum(bits.cast_to<float>())), factor);
  }
};

IRON_INLINE Sum below(const Job &job, const Words &product, const Words &top) {
  return exp2_in_range(Exponent(job)(aie::sub(as_sum(product), as_sum(top))));
}

// Combines the 8 lanes of each query, and gives each of them the result.
template <class F> IRON_INLINE Words across(Words v, F combine) {
  IRON_UNROLL
  for (unsigned step = 1; step < kAcross; step *= 2) {
    const auto [even, odd] = aie::interleave_unzip(v.extract<16>(0), v.extract<16>(1), step);
    const auto [low, high] = aie::interleave_zip(odd, even, step);
    v = combine(v, aie::concat(low, high));
  }
  return v;
}

IRON_INLINE Words larger(const Words &a, const Words &b) {
  const Words high = aie::max(a, b);
  return aie::select(high, aie::min(a, b), aie::lt(high, 0));
}

__attribute__((noinline)) void rescale(Output sums, const Table &factors) {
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
__attribute__((noinline)) void raise(Work &work, unsigned v, unsigned count) {
  const uint8_t *products = work.cells[v][0];
  Words peak = load<int32_t>(products);
  IRON_NO_UNROLL
  for (unsigned i = 1; i < count; ++i)
    peak = larger(peak, load<int32_t>(products + 128 * i));
  peak = across(peak, [](const Words &a, const Words &b) IRON_ALWAYS { return larger(a, b); });
  const Words old = load<int32_t>(work.tops[v]);
  const auto moves = aie::lt(work.job.margin, as_words(aie::sub(as_sum(peak), as_sum(old))));
  const Words top = aie::select(old, peak, moves);
  store(work.tops[v], top);
  const auto shrinks = moves & aie::neq(old, kNoTop);
  if (shrinks.empty())
    return;
  const Bf16 factor = narrow(below(work.job, old, top));
  const Words total = load<int32_t>(work.totals[v]);
  const Sum shrunk = product<1>(split<2>(as_sum(total)), Limbs<1>{factor});
  store(work.totals[v], aie::select(total, as_words(shrunk), shrinks));
  Table factors;
  factors.set(aie::select(kOne, as_bits(factor), shrinks));
  rescale(work.sums[v * kDown], factors);
}

// Hides from each query the keys after it, and those before its window. `key` counts from the first query.
IRON_INLINE void hide(Output cell, const Bits &tokens, int32_t key, int32_t window) {
  IRON_NO_UNROLL
  for (unsigned i = 0; i < kCell; ++i, ++key, cell += 128) {
    const auto hidden = aie::lt(tokens, i16(limited(key, -8, 0x7fff))) |
                        aie::ge(tokens, i16(limited(key + window, -8, 0x7fff)));
    store(cell, aie::select(load<int32_t>(cell), kHidden, hidden));
  }
}

// Would any weight pass 256? `Exponent` may lose a NaN, so here one reaches the total.
IRON_INLINE bool survey(Work &work, unsigned v, unsigned count) {
  const Sum top = load_sum(work.tops[v]);
  Sum all = aie::zeros<accfloat, kLanes>();
  Words excess = aie::zeros<int32_t, kLanes>();
  IRON_NO_UNROLL
  for (const uint8_t *at = work.cells[v][0], *end = at + 128 * count; at < end; at += 128) {
    const Sum product = load_sum(at);
    all = aie::add(all, product);
    excess = aie::max(excess, as_words(aie::sub(product, top)));
  }
  store_sum(work.totals[v], aie::add(load_sum(work.totals[v]), aie::sub(all, all)));
  return !aie::lt(work.job.margin, excess).empty();
}

// Sums the weights as they were rounded, and puts each query's 8 side by side.
IRON_INLINE void total(Work &work, unsigned v, unsigned cells) {
  Sum sum = load_sum(work.totals[v]);
  IRON_NO_UNROLL
  for (uint8_t *at = work.cells[v][0], *end = at + 64 * kCell * cells; at < end; at += 64 * kCell) {
    Bits weights[kCell];
    IRON_UNROLL
    for (unsigned i = 0; i < kCell; ++i) {
      weights[i] = load<int16_t>(at + 64 * i);
      sum = aie::mac(sum, as_bf16(weights[i]), constant<kOne>());
    }
    if constexpr (kWide) {
      transpose(weights);
      IRON_UNROLL
      for (unsigned i = 0; i < kCell; ++i)
        store(at + 64 * i, weights[i]);
    }
  }
  store_sum(work.totals[v], sum);
}

IRON_INLINE Sum whole_total(const Work &work, unsigned v) {
  const auto add = [](const Words &a, const Words &b)
                       IRON_ALWAYS { return as_words(aie::add(as_sum(a), as_sum(b))); };
  return as_sum(across(load<int32_t>(work.totals[v]), add));
}

} // namespace

extern "C" void attention_softmax(Work *__restrict work) {
  const Modes modes;
  const Job &job = work->job;
  const unsigned vectors = (job.rows + kDown - 1) / kDown;
  unsigned cells = 0;
  IRON_NO_UNROLL
  for (int32_t object = 0; object < job.scored; ++object) {
    const int32_t first = position_of(job, object) - job.distance, end = first + live_in(job, object);
    IRON_NO_UNROLL
    for (int32_t key = first; key < end; key += 8, ++cells) {
      IRON_NO_UNROLL
      for (unsigned v = 0; (key + 7 > 0 || key < job.oldest) && v < vectors; ++v)
        hide(work->cells[v][cells], load<int16_t>(work->tokens[v]), key, job.window);
    }
  }
  if (cells == 0)
    return;
  // Several short loops, since neither the chip's compiler nor a CPU overlaps the turns of a long one.
  const unsigned count = cells * kCell;
  IRON_NO_UNROLL
  for (unsigned v = 0; v < vectors; ++v)
    if (survey(*work, v, count))
      raise(*work, v, count);
  const Exponent exponent(job);
  IRON_NO_UNROLL
  for (unsigned v = 0; v < vectors; ++v) {
    const Sum top = load_sum(work->tops[v]);
    IRON_NO_UNROLL
    for (uint8_t *at = work->cells[v][0], *end = at + 128 * count; at < end; at += 128)
      store_sum(at, exponent(aie::sub(load_sum(at), top)));
  }
  IRON_NO_UNROLL
  for (unsigned v = 0; v < vectors; ++v) {
    uint8_t *row = work->cells[v][0];
    IRON_NO_UNROLL
    for (unsigned i = 0; i < count; ++i)
      store(row + 64 * i, narrow(exp2_in_range(load_sum(row + 128 * i))));
  }
  IRON_NO_UNROLL
  for (unsigned v = 0; v < vectors; ++v)
    total(*work, v, cells);
}

// Gives the next piece of the results. A token's last ones, which no report follows, have no padding.
extern "C" void attention_divide(Work *__restrict work, Output result) {
  const Modes modes;
  Job &job = work->job;
  const Limbs<2> scale{spread(job.value_scale[0]), spread(job.value_scale[1])};
  const unsigned first = job.given, end = limited(job.heads * kGroup, 0, first + kPiece);
  job.given += kPiece;
  IRON_NO_UNROLL
  for (unsigned query = first, offset = 0; query < end;) {
    unsigned row = query / kGroup * kRows + query % kGroup;
    const LimbTable<2> inverses(
        split<2>(product<1>(split<2>(reciprocal(whole_total(*work, row / kDown))), scale)));
    do {
      const Limbs<2> inverse = inverses[row % kDown * kAcross];
      IRON_NO_UNROLL
      for (unsigned d = 0; d < kDepth; d += 32) {
        const Bf16 values = narrow(product<1>(split<2>(load_sum(work->sums[row] + 4 * d)), inverse));
        const unsigned count = kRagged && !job.reports && d + 32 == kDepth ? kSize + 32 - kDepth : 32;
        if constexpr (kRagged)
          store_run(result, offset, as_bits(values), count);
        else
          store(result + offset, values);
        offset += 2 * count;
      }
    } while (++query < end && query % kGroup && ++row % kDown);
  }
}

// Follows a partial result: for each 4 queries, their tops and then their totals, each twice.
extern "C" void attention_report(Work *__restrict work, Output report) {
  const Modes modes;
  IRON_NO_UNROLL
  for (unsigned v = 0; kByHead && v < unsigned(work->job.rows) / 4; ++v) {
    const auto both = aie::concat(aie::filter_even(load<int32_t>(work->tops[v])),
                                  aie::filter_even(as_words(whole_total(*work, v))));
    store(report + 64 * v, aie::filter_even(both));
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
  const uint8_t *part = work->queries;
  IRON_NO_UNROLL
  for (unsigned v = 0; kByHead && v < unsigned(job.rows) / 4; ++v) {
    const Words both = doubled(load<int32_t, 16>(work->queries + kResult + 64 * v));
    const Words tops = doubled(both.extract<16>(0)), totals = doubled(both.extract<16>(1));
    store(work->cells[v][0], tops);
    raise(*work, v, 1);
    const Sum share = below(job, tops, load<int32_t>(work->tops[v]));
    const Limbs<2> weight = split<2>(product<1>(split<2>(share), split<2>(as_sum(totals))));
    store_sum(work->totals[v],
              add_product<1>(load_sum(work->totals[v]), weight, Limbs<1>{constant<power_of_two(-3)>()}));
    const LimbTable<2> weights(weight);
    IRON_NO_UNROLL
    for (unsigned row = 4 * v; row < 4 * v + 4 && row % kRows < kGroup; ++row) {
      const Limbs<2> own = weights[row % 4 * 8];
      IRON_NO_UNROLL
      for (uint8_t *sum = work->sums[row]; sum < work->sums[row] + 4 * kDepth; sum += 128, part += 64)
        store_sum(sum, add_product<1>(load_sum(sum), own, Limbs<1>{load<bfloat16>(part)}));
    }
  }
  job.kept = 0;
  job.next = -1;
}
