// Up to IRON_ROWS rows of bf16 activations times one record of quantized weights.
// Codes are multiplied as they are, and a scale is applied once a group.
#include <iron/weight_only.h>

using namespace iron;

namespace {

constexpr unsigned kPitch = kSlices * kSlice * 2;
// Offsets and spans of half a slice each double the sums of a row.
constexpr unsigned kRows =
    at_most(IRON_ROWS, at_least(PairSums::kRowsAtOnce / kSpansPerSlice / (1 + IRON_OFFSETS), 1));

// One row's sums of one span.
class SpanSums {
  PairSums levels, activations;

public:
  IRON_INLINE void add(const WeightPairs &weights, int32_t x) {
    levels.add(weights.half, x);
    if constexpr (IRON_OFFSETS)
      activations.add({constant<kOne>(), constant<kOne>()}, x);
  }

  IRON_INLINE Sum scaled(const Limbs<kScaleLimbs> &scale, const Limbs<2> &offset) const {
    const Sum value = product<1>(split<2>(levels.total()), scale);
    if constexpr (IRON_OFFSETS)
      return add_product<1>(value, split<2>(activations.total()), offset);
    else
      return value;
  }
};

// The weights of some slices that share their scales. For more than a band of rows they are decoded once,
// and else as they are used, which needs no memory.
class Group {
  static constexpr bool kIsKept = IRON_ROWS > kBandRows;

  const Record &record;
  const Decoder decode;
  alignas(64) uint8_t kept[kIsKept ? kSlicesPerGroup : 1][kIsKept ? 8 : 1][kIsKept ? 256 : 64];

public:
  const unsigned first, slices, index;

  IRON_INLINE Group(const Record &record, unsigned first)
      : record(record), decode(record, first * kSlice / IRON_GROUP), first(first),
        slices(at_most(record.slices - first, kSlicesPerGroup)), index(first * kSlice / IRON_GROUP) {
    if constexpr (kIsKept) {
      IRON_PIPELINE_AT_LEAST (8, i, 8 * slices) {
        const auto [lower, upper] = decode(record.codes(first + i / 8), i % 8);
        store_pairs(kept[i / 8][i % 8], lower);
        store_pairs(kept[i / 8][i % 8] + 128, upper);
      }
    }
  }

  IRON_INLINE LevelPair levels(unsigned slice, unsigned pair) const {
    if constexpr (kIsKept)
      return {load_pairs(kept[slice][pair]), load_pairs(kept[slice][pair] + 128)};
    else
      return decode(record.codes(first + slice), pair);
  }
};

struct Factors {
  Limbs<kScaleLimbs> scale;
  Limbs<2> offset;
};

// Adds the products of kRows rows with one group.
IRON_INLINE void add_rows(const uint8_t *x, const Group &group, const Factors *factors, uint8_t *sums) {
  SpanSums spans[kSpansPerSlice][kRows];
  IRON_NO_UNROLL
  for (unsigned slice = 0; slice < group.slices; ++slice, x += kSlice * 2) {
    IRON_PIPELINE (pair, 8) {
      const auto [lower, upper] = group.levels(slice, pair);
      IRON_UNROLL
      for (unsigned row = 0; row < kRows; ++row) {
        spans[0][row].add(lower, load_x_pair(x + row * kPitch, pair));
        spans[kSpansPerSlice - 1][row].add(upper, load_x_pair(x + row * kPitch, 8 + pair));
      }
    }
  }
  IRON_UNROLL
  for (unsigned row = 0; row < kRows; ++row, sums += kRowSumsBytes) {
    Sum total(load<float>(sums));
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half)
      total = aie::add(total, spans[half][row].scaled(factors[half].scale, factors[half].offset));
    store(sums, total.to_vector<float>());
  }
}

} // namespace

extern "C" void IRON_TAGGED(weight_only_gemv)(Input x, Input w, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Record::Room room;
  const Record record(w, state, room);
  const unsigned rows = IRON_ROWS == 1 ? 1 : state.rows();
  sums += state.first_row() * kRowSumsBytes;
  IRON_NO_UNROLL
  for (unsigned first = 0; first < record.slices; first += kSlicesPerGroup) {
    const Group group(record, first);
    Factors factors[kSpansPerSlice];
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half) {
      factors[half].scale = record.scale(group.index + half);
      if constexpr (IRON_OFFSETS)
        factors[half].offset = split<2>(record.offset(group.index + half));
    }
    IRON_NO_UNROLL
    for (unsigned row = 0; row < rows; row += kRows)
      add_rows(x + row * kPitch + first * kSlice * 2, group, factors, sums + row * kRowSumsBytes);
  }
  state.next_part();
}
