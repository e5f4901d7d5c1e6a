// The start of a job of the attention unit: its command, and a core's share of the queries.
#include <iron/attention.h>

using namespace iron;

namespace {

// Of a stream of objects, keeps every kSharers-th run of `Run` bytes, until it has `Bytes`.
template <unsigned Run, unsigned Bytes> IRON_INLINE void collect(Input object, Output to, Job &job) {
  if (job.kept == 0 && job.next < 0)
    job.next = job.sharer * Run;
  unsigned next = job.next, kept = job.kept;
  IRON_NO_UNROLL
  for (; next < kObject && kept < Bytes; next += kept % Run ? 64 : 64 + (kSharers - 1) * Run) {
    copy<64>(to + kept, object + next);
    kept += 64;
  }
  job.next = next - kObject;
  job.kept = kept;
}

constexpr unsigned kQueryBytes = kDepth * bits_of(kQuery) / 8;

// Which of the job's queries a row holds. Padding gives one past them all.
IRON_INLINE unsigned query_of(const Job &job, unsigned row) {
  const unsigned own = row / kRows * kGroup + row % kRows;
  return row % kRows < kGroup ? (own / kPiece * kSharers + job.sharer) * kPiece + own % kPiece : job.queries;
}

IRON_INLINE Bits whole_limb_of(const Work &work, unsigned row, unsigned d, unsigned limb) {
  if (query_of(work.job, row) >= unsigned(work.job.queries))
    return aie::zeros<int16_t, kLanes>();
  const uint8_t *from =
      work.sums[0] + (row / kRows * kGroup + row % kRows) * kQueryBytes + d * bits_of(kQuery) / 8;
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

// Lays out 32 values of some rows as products.cc reads them: transposed if wide, else in tiles of 4 by 8.
IRON_INLINE void arrange(Work &work, unsigned row, unsigned d, unsigned limb) {
  uint8_t *to = work.queries + 2 * limb * kHeads * kRows * kDepth;
  if constexpr (kWide) {
    Bits rows[8];
    IRON_NO_UNROLL
    for (unsigned i = 0; i < 8; ++i)
      rows[i] = limb_of(work, row + i, d, limb);
    transpose(rows);
    IRON_UNROLL
    for (unsigned i = 0; i < 32; ++i)
      store(to + 2 * ((d + i) * kRows + row), rows[i / 4].extract<8>(i % 4));
  } else {
    const Bits values = limb_of(work, row, d, limb);
    IRON_UNROLL
    for (unsigned i = 0; i < 4; ++i)
      store(to + 8 * (row / 4 * kDepth + d) + 16 * (row % 4) + 64 * i, values.extract<8>(i));
  }
}

IRON_INLINE void number_tokens(Work &work) {
  Bits places = aie::zeros<int16_t, kLanes>();
  IRON_NO_UNROLL
  for (unsigned place = 1; place < kAcross; ++place)
    places = aie::select(places, i16(-place), aie::mask<kLanes>::from_uint32(0x01010101u << place));
  unsigned token = 0, end = work.job.queries_a_token;
  IRON_NO_UNROLL
  for (unsigned v = 0; v < kVectors; ++v) {
    Bits tokens = aie::broadcast<int16_t, kLanes>(i16(token));
    IRON_NO_UNROLL
    for (unsigned row = 0; row < kDown && end < unsigned(work.job.queries); ++row) {
      for (const unsigned query = query_of(work.job, v * kDown + row); end <= query; ++token)
        end += work.job.queries_a_token;
      tokens = aie::select(tokens, i16(token), aie::mask<kLanes>::from_uint32(~0u << row * kAcross));
    }
    store(work.tokens[v], aie::add(tokens, places));
  }
}

} // namespace

// `member` is the core's place among those that see the same objects.
extern "C" void attention_begin(Input command, Work *__restrict work, int32_t member) {
  copy<sizeof(Job)>(reinterpret_cast<uint8_t *>(work), command);
  Job &job = work->job;
  job.sharer = unsigned(member) % kSharers;
  job.first = unsigned(member) / kSharers * kShare;
  job.heads = job.queries == 0 ? 0 : kByHead ? limited(kSlab - job.sharer * kHeads, 0, kHeads) : 1;
  job.rows = kByHead ? job.heads * kRows : job.pieces * kPiece;
  job.next = -1;
}

extern "C" void attention_collect_queries(Input object, Work *__restrict work) {
  collect<kPiece * kQueryBytes, kHeads * kGroup * kQueryBytes>(object, work->sums[0], work->job);
}

extern "C" void attention_collect_part(Input object, Work *__restrict work) {
  if constexpr (kByHead)
    collect<kResult, kResult + 64 * kVectors>(object, work->queries, work->job);
}

extern "C" void attention_arrange(Work *__restrict work) {
  const unsigned rows = work->job.heads * kRows;
  IRON_NO_UNROLL
  for (unsigned i = 0; work->job.keys && i < kLimbs * kDepth / 32; ++i) {
    IRON_NO_UNROLL
    for (unsigned row = 0; row < rows; row += kWide ? 8 : 1)
      arrange(*work, row, i / kLimbs * 32, i % kLimbs);
  }
  number_tokens(*work);
  IRON_NO_UNROLL
  for (unsigned at = 0; at < rows * 4 * kDepth; at += 64)
    clear<64>(work->sums[0] + at);
  IRON_NO_UNROLL
  for (unsigned v = 0; v < kVectors; ++v) {
    store(work->tops[v], aie::broadcast<int32_t, kLanes>(kNoTop));
    store_sum(work->totals[v], Sum(constant<power_of_two(-60)>())); // so that a total is never zero
  }
}
