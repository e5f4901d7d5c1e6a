// The gated delta rule, on 32 columns of a head's state S, since columns do not depend on each other.
//
// S is f32, and only ever added to, so a slow decay or a small update is never rounded away. What is added is
// worked out from S as bf16.
#include <iron/elementary.h>

using namespace iron;

namespace {

constexpr unsigned kDepth = IRON_DEPTH, kCores = IRON_CORES, kEntries = IRON_ENTRIES;
constexpr unsigned kObject = IRON_OBJECT, kStateRows = IRON_STATE_ROWS, kResultRows = 8;

// A round has some heads of some tokens, and an entry for each pair. These are the words of
// iron/operators/gated_delta_rule/design.py.
struct Round {
  uint32_t loops[4], result_objects;
  uint32_t tokens, live;       // of each head: all, and those that are no padding. Several heads have one
  uint32_t k, v, g, beta;      // where each begins among the operands, after q
  uint32_t core, entry;        // the core's own: its place in the column, and the next entry
  uint32_t taken, rows, given; // and objects of operands, rows of the state, and objects of results
  uint32_t key_rows[32];       // the row of q and k that each entry uses
  uint32_t unused[16];
};

struct alignas(64) Work {
  Round round;
  uint8_t state[kDepth][128];
  uint8_t y[at_least(kEntries, 2 * kResultRows)][64];
  uint8_t operands[IRON_OPERAND_BYTES];
};
static_assert(sizeof(Work) == IRON_WORK_BYTES);

IRON_INLINE Sum load_sum(const uint8_t *from) { return Sum(load<float>(from)); }
IRON_INLINE Sum spread_word(int32_t bits) {
  return Sum(aie::broadcast<int32_t, kLanes>(bits).cast_to<float>());
}
IRON_INLINE Bf16 spread(const uint8_t *row, unsigned i) {
  return as_bf16(aie::broadcast<int16_t, kLanes>(reinterpret_cast<const int16_t *>(row)[i]));
}

// The place stays within the operands even if a miscompiled kernel has left the round's words junk.
IRON_INLINE const uint8_t *operand(const Work &work, unsigned offset, unsigned bytes) {
  return work.operands + at_most(offset, sizeof work.operands - bytes);
}
IRON_INLINE int32_t word_at(const Work &work, unsigned offset) {
  return *reinterpret_cast<const int32_t *>(operand(work, offset, 4));
}

// e^g - 1 for |g| < 1/2, by its series, which keeps a slow decay's rate as exact as a fast one's.
IRON_INLINE Bf16 growth(const Sum &g) {
  const Bf16 x = narrow(g);
  Bf16 series = constant<bf16_bits(1.0f / 24)>();
  series = narrow(aie::mac(Sum(constant<bf16_bits(1.0f / 6)>()), series, x));
  series = narrow(aie::mac(Sum(constant<power_of_two(-1)>()), series, x));
  return narrow(aie::mac(g, narrow(aie::mul(x, x)), series));
}

IRON_INLINE Bf16 decay_of(int32_t g) {
  const Limbs<2> log2e{constant<bf16_bits(1.4453125f)>(), constant<bf16_bits(-0.0026174591f)>()};
  const Bf16 decay = narrow(exp2(product<1>(split<2>(clamp<-100, 100>(spread_word(g))), log2e)));
  return (g & 0x7fffffff) > kInfinity << 16 ? constant<kNan>() : decay;
}

// Sums S^T x, from several partial sums so that each need not wait for the one before. f(i) gives row i.
template <class Row> IRON_INLINE Sum weighed_rows(const uint8_t *x, Row row) {
  constexpr unsigned kChains = 2;
  Sum sums[kChains];
  IRON_UNROLL
  for (Sum &sum : sums)
    sum = aie::zeros<accfloat, kLanes>();
  IRON_PIPELINE (turn, kDepth / kChains) {
    IRON_UNROLL
    for (unsigned i = 0; i < kChains; ++i)
      sums[i] = aie::mac(sums[i], row(kChains * turn + i), spread(x, kChains * turn + i));
  }
  return aie::add(sums[0], sums[1]);
}

// S becomes factor * S, or with `Adds` S + factor * S. Gives the new S^T k.
template <bool Adds> IRON_INLINE Sum decay(Output state, Input k, const Bf16 &factor) {
  const Sum recalled = weighed_rows(k, [&](unsigned i) IRON_ALWAYS {
    const Sum old = load_sum(state + 128 * i);
    const Bf16 rounded = narrow(old);
    store(state + 128 * i,
          (Adds ? aie::mac(old, rounded, factor) : aie::mul(rounded, factor)).template to_vector<float>());
    return rounded;
  });
  return add_product<1>(Adds ? recalled : aie::zeros<accfloat, kLanes>(), split<2>(recalled),
                        Limbs<1>{factor});
}

// S gains k times `delta`. Gives the new S^T q.
IRON_INLINE Sum update(Output state, Input q, Input k, const Bf16 &delta) {
  return weighed_rows(q, [&](unsigned i) IRON_ALWAYS {
    const Sum row = aie::mac(load_sum(state + 128 * i), delta, spread(k, i));
    store(state + 128 * i, row.to_vector<float>());
    return narrow(row);
  });
}

IRON_INLINE Bf16 step(Work &work, unsigned entry) {
  const Round &round = work.round;
  const unsigned key = 2 * kDepth * round.key_rows[entry];
  const uint8_t *q = operand(work, key, 2 * kDepth), *k = operand(work, round.k + key, 2 * kDepth);
  const int32_t g = word_at(work, round.g + 4 * entry);
  const Sum recalled = (g & 0x7fffffff) < power_of_two(-1) << 16
                           ? decay<true>(work.state[0], k, growth(spread_word(g)))
                           : decay<false>(work.state[0], k, decay_of(g));
  const Sum v(load<bfloat16>(work.operands + round.v + 64 * (entry * kCores + round.core)));
  const Limbs<2> beta = split<2>(spread_word(word_at(work, round.beta + 4 * entry)));
  return narrow(update(work.state[0], q, k, narrow(product<1>(split<2>(aie::sub(v, recalled)), beta))));
}

template <unsigned Bytes> IRON_INLINE void move(Output to, Input from) {
  IRON_PIPELINE (i, Bytes / 128)
    copy<128>(to + 128 * i, from + 128 * i);
}

// Counts on through the state's rows, and round to its first.
IRON_INLINE uint8_t *next_rows(Work &work, unsigned count) {
  const unsigned row = work.round.rows;
  work.round.rows = row + count < kDepth ? row + count : 0;
  return work.state[0] + 128 * row;
}

} // namespace

// The state stays from one round to the next.
extern "C" void delta_begin(Input command, Work *__restrict work, int32_t core) {
  copy<sizeof(Round)>(reinterpret_cast<uint8_t *>(work), command);
  work->round.core = core;
}

extern "C" void delta_take_operands(Input object, Work *__restrict work) {
  move<kObject>(work->operands + kObject * work->round.taken++, object);
}

// An object has rows of all the column's cores.
extern "C" void delta_take_state(Input object, Work *__restrict work) {
  const uint8_t *from = object + 128 * work->round.core;
  uint8_t *to = next_rows(*work, kStateRows);
  IRON_PIPELINE (row, kStateRows)
    copy<128>(to + 128 * row, from + 128 * kCores * row);
}

extern "C" void delta_step(Work *__restrict work) {
  const Modes modes;
  Round &round = work->round;
  const unsigned entry = round.entry++ % kEntries;
  const bool is_live = (round.tokens > 1 ? entry : 0) < round.live;
  store_halves(work->y[entry], is_live ? as_bits(step(*work, entry)) : aie::zeros<int16_t, kLanes>());
}

extern "C" void delta_give_state(Work *__restrict work, Output object) {
  move<128 * kResultRows>(object, next_rows(*work, kResultRows));
}

extern "C" void delta_give_results(Work *__restrict work, Output object) {
  move<128 * kResultRows>(object, work->y[0] + 128 * kResultRows * work->round.given++);
}
