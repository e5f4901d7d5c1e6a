// The start of a job of the attention unit: its command, its extras, and a core's share of the queries.
#include <iron/attention.h>

using namespace iron;

namespace {

constexpr unsigned kQueryBytes = kDepth * bits_of(kQuery) / 8;

// Which of the job's queries a row of the core's first head holds. Padding gives one past them all.
IRON_INLINE unsigned query_of(const Job &job, unsigned row) {
  return row < kGroup ? (row / kRun * kSharers + job.sharer) * kPiece + row % kRun : job.queries;
}

// Calls f(row, token, place among the token's queries) for all rows. Padding repeats the row before it.
template <class F> IRON_INLINE void for_tokens(const Job &job, F f) {
  const unsigned queries = job.queries, each = job.queries_a_token;
  unsigned token = 0, place = 0, last = 0;
  IRON_NO_UNROLL
  for (unsigned row = 0; row < kRows; ++row) {
    if (const unsigned query = query_of(job, row); query < queries) {
      for (place += query - last, last = query; place >= each; place -= each)
        ++token;
    }
    f(row, token, place);
  }
}

IRON_INLINE Bits whole_limb_of(const Work &work, unsigned row, unsigned d, unsigned limb) {
  if (query_of(work.job, row % kRows) >= unsigned(work.job.queries))
    return aie::zeros<int16_t, kLanes>();
  const uint8_t *from =
      work.sums[0] + arrival_of(row / kRows, row % kRows) * kQueryBytes + d * bits_of(kQuery) / 8;
  if constexpr (kLimbs == 1)
    return load<int16_t>(from);
  // Truncated, so that the first cannot overflow. Two hold an f16 exactly, and an f32 to 2^-15.
  const Decoded value = decode<kQuery>(from);
  const Limbs<3> limbs = split<3, true>(magnitude<kQuery>(value));
  return with_sign(as_bits(limb ? limbs.limb[1] : limbs.limb[0]), value.sign);
}

IRON_INLINE Bits limb_of(const Work &work, unsigned row, unsigned d, unsigned limb) {
  const Bits bits = whole_limb_of(work, row, d, limb);
  return kRagged && d + 32 == kDepth ? aie::select(i16(0), bits, first_lanes(kSize + 32 - kDepth)) : bits;
}

// Lays out 32 values of some rows as products.cc reads them: transposed, as they are, or in tiles of 4 by 8.
IRON_INLINE void arrange(Work &work, unsigned row, unsigned d, unsigned limb) {
  uint8_t *to = work.queries + 2 * limb * kHeads * kRows * kDepth;
  if constexpr (kWide) {
    Bits rows[8];
    IRON_NO_UNROLL
    for (unsigned i = 0; i < 8; ++i)
      rows[i] = limb_of(work, row + i, d, limb);
    transpose(rows);
    IRON_LOOP (i, 8) {
      const Bits columns = rows[i];
      IRON_UNROLL
      for (unsigned j = 0; j < 4; ++j)
        store(to + 2 * ((d + 4 * i + j) * kRows + row), columns.extract<8>(j));
    }
  } else if constexpr (kDots) {
    store(to + 2 * (row * kDepth + d), limb_of(work, row, d, limb));
  } else {
    const Bits values = limb_of(work, row, d, limb);
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      store(to + 8 * (row / 4 * kDepth + d) + 16 * (row % 4) + 64 * i, values.extract<8>(i));
  }
}

IRON_INLINE bool is_scale(int32_t bits) {
  return bits >= power_of_two(-30) << 16 && bits <= power_of_two(30) << 16;
}

IRON_INLINE void keep_limbs(int32_t (&to)[2], const Limbs<2> &limbs) {
  to[0] = as_bits(limbs.limb[0])[0];
  to[1] = as_bits(limbs.limb[1])[0];
}

// Rounds in integer lanes. No trial could show a wrong mode here, since it would barely move the factor.
IRON_INLINE Limbs<2> nearest_limbs(const Sum &v) {
  const auto nearest = [](const Sum &x) IRON_ALWAYS {
    return as_bf16(aie::filter_odd(aie::add(as_words(x), 0x8000).cast_to<int16_t>(), 1));
  };
  const Bf16 high = nearest(v);
  return {high, nearest(aie::msc(v, high, constant<kOne>()))};
}

// Works out the rest of a head's scales from the keys' own. A capped product is a tanh, whose factor is the
// cap.
IRON_INLINE void derive(Scales &scales, const Job &job) {
  Sum factor = product<1>(nearest_limbs(as_sum(everywhere(job.factor))),
                          nearest_limbs(as_sum(everywhere(scales.key))));
  if (kHasCap && job.cap) {
    keep_limbs(scales.slope, nearest_limbs(factor));
    factor = as_sum(everywhere(job.cap));
  }
  keep_limbs(scales.factor, nearest_limbs(factor));
  const Limbs<2> inverse = split<2>(reciprocal(factor));
  const Limbs<2> lowest{constant<bf16_bits(-127)>(), constant<power_of_two(-2)>()};
  scales.floor = as_words(product<1>(inverse, lowest))[0];
  scales.margin = as_words(aie::mul(inverse.limb[0], constant<power_of_two(3)>()))[0];
}

} // namespace

// `member` is the core's place among those that see the same objects.
extern "C" void attention_begin(Input command, Work *__restrict work, int32_t member) {
  copy<sizeof(Job)>(reinterpret_cast<uint8_t *>(work), command);
  Job &job = work->job;
  job.sharer = unsigned(member) % kSharers;
  job.first = unsigned(member) / kSharers * kShare;
  job.start += job.first;
  job.heads = kByHead ? limited(kSlab - job.sharer * kHeads, 0, kHeads) : 1;
  job.rows = job.pieces * kRun;
  job.next = -1;
  for_tokens(job, [&](unsigned row, int32_t token, unsigned) IRON_ALWAYS {
    work->firsts[row] = limited(job.first_key + token, 0, job.keys);
    work->ends[row] = limited(job.end_key + token, 0, job.keys);
  });
  IRON_NO_UNROLL
  for (Scales &scales : work->scales)
    scales.key = job.key_scale, scales.value = job.value_scale;
  IRON_LOOP (row, kHasSinks ? kHeads * kRows : 0)
    work->sinks[row] = kMinusInfinity;
}

// Takes the next extra. It begins with the words of the job's first token, or first head.
extern "C" void attention_note(Input object, Work *__restrict work) {
  Job &job = work->job;
  const int32_t extra = job.extras & -job.extras;
  const auto word = [&](unsigned i) IRON_ALWAYS {
    return reinterpret_cast<const int32_t *>(object)[at_most(i, kObject / 4 - 1)];
  };
  job.extras -= extra;
  if (!kByHead && extra == kBounds) {
    for_tokens(job, [&](unsigned row, unsigned token, unsigned) IRON_ALWAYS {
      work->firsts[row] = limited(word(2 * token), work->firsts[row], job.keys);
      work->ends[row] = limited(word(2 * token + 1), 0, work->ends[row]);
    });
    return;
  }
  IRON_NO_UNROLL
  for (unsigned head = 0; head < job.live_heads(); ++head) {
    if (kHasSinks && extra == kSinks) {
      for_tokens(job, [&](unsigned row, unsigned, unsigned place)
                          IRON_ALWAYS { work->sinks[head * kRows + row] = word(head * kRun + place); });
    } else {
      const int32_t scale = word(kByHead && !(job.shared_extras & extra) ? job.sharer * kHeads + head : 0);
      (extra == kKeyScales ? work->scales[head].key : work->scales[head].value) = scale;
    }
  }
}

// Of a stream of queries, or of a partial result, keeps every kSharers-th piece.
extern "C" void attention_collect(Input object, Work *__restrict work, int32_t is_part) {
  Job &job = work->job;
  uint8_t *to = is_part ? work->queries : work->sums[0];
  const unsigned piece = is_part ? kResult : kPiece * kQueryBytes;
  const unsigned wanted = job.pieces * piece + (is_part ? 64 * kVectors : 0);
  if (job.kept == 0 && job.next < 0)
    job.next = job.sharer * piece;
  unsigned next = job.next, kept = job.kept;
  IRON_NO_UNROLL
  while (next < kObject && kept < wanted) {
    copy<64>(to + kept, object + next);
    kept += 64;
    const unsigned begun = is_part ? kept % kResult : kept % (kPiece * kQueryBytes);
    next += begun ? 64 : 64 + (kSharers - 1) * piece;
  }
  job.next = next - kObject;
  job.kept = kept;
}

extern "C" void attention_arrange(Work *__restrict work) {
  const Modes modes;
  const Job &job = work->job;
  const unsigned heads = job.live_heads(), rows = kWide ? kRows : (job.live_rows() + 3) / 4 * 4;
  IRON_NO_UNROLL
  for (unsigned i = 0; job.keys && i < heads * kLimbs * kDepth / 32; ++i) {
    const unsigned head = i / (kLimbs * kDepth / 32), part = i % (kLimbs * kDepth / 32);
    IRON_NO_UNROLL
    for (unsigned row = 0; row < rows; row += kWide ? 8 : 1)
      arrange(*work, head * kRows + row, part / kLimbs * 32, part % kLimbs);
  }
  IRON_NO_UNROLL
  for (unsigned head = 0; head < heads; ++head) {
    IRON_PIPELINE_AT_LEAST (8, i, rows * kDepth / 16)
      clear<64>(work->sums[head * kRows] + 64 * i);
    Scales &scales = work->scales[head];
    derive(scales, job);
    // A total is never zero. Scales that come as data cannot be refused, so bad ones give NaN.
    const int32_t total =
        is_scale(scales.key) && is_scale(scales.value) ? power_of_two(-60) << 16 : kUndefined;
    IRON_NO_UNROLL
    for (unsigned v = vector_at(head, 0); v < vector_at(head, kRows); ++v) {
      store(work->tops[v], everywhere(kNoTop));
      store(work->totals[v], everywhere(total));
    }
  }
}
