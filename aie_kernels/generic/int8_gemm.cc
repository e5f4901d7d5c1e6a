// Bands of int8 activations times one record of integer weights, which is first expanded to bytes.
// With IRON_ROW_MAJOR the weights are no record, but 64 plain rows of 256 bytes.
#include <iron/int8_tiles.h>

using namespace iron;

namespace {

// Codes stay unsigned, which a CPU multiplies faster, and their zero point gets a product of its own. Groups'
// own zero points are first moved to 16, but int8 has no room for that.
constexpr int kCentre = IRON_ZEROS ? 16 : kMidpoint, kCodeMask = (IRON_ZEROS ? 32 : 1 << IRON_BITS) - 1;
constexpr bool kSeparateZeros = IRON_ZEROS && IRON_BITS == 8;
constexpr unsigned kPitch = kActivations == Activations::kPlain ? kSlices * kSlice : kQuantizedBytes;

struct Work {
  uint8_t weights[kSlices][4][kTilesPerBand][64]; // tiles [k][channel]
  uint8_t factors[2 * kSlices][kGroupBytes];
  uint8_t x[kSlices][4][64];                // tiles [row][k]
  uint8_t x_scales[kSlices][kBandRows * 2]; // bf16
};

static_assert(sizeof(Work) == 14464);

IRON_INLINE void expand_codes(const Record &record, Work &work) {
  IRON_LOOP (slice, record.slices) {
    const Tiles zeros = spread(aie::sub(record.zeros(slice * kSlice / IRON_GROUP), int8_t(kCentre)));
    const auto tile = [&](const Codes &codes, unsigned j) IRON_ALWAYS {
      const Tile turned = aie::transpose(codes.cast_to<int8_t>(), 8, 8);
      return IRON_ZEROS && !kSeparateZeros ? aie::sub(turned, zeros.tile[j]) : turned;
    };
    IRON_UNROLL
    for (unsigned pair = 0; pair < 8; ++pair) {
      const auto [first, second] = load_pair<IRON_BITS>(record.codes(slice), pair);
      const unsigned s = pair / kTilesPerBand, j = pair % kTilesPerBand;
      store(work.weights[slice][s][j], tile(first, j));
      store(work.weights[slice][s + 2][j], tile(second, j));
    }
  }
}

IRON_INLINE void expand_factors(const Record &record, Work &work) {
  IRON_LOOP (group, (record.slices * kSlice + IRON_GROUP - 1) / IRON_GROUP) {
    uint8_t *to = work.factors[group];
    store_factors(to, record, group);
    if constexpr (kSeparateZeros)
      store(to + kOffsetsAt, record.zeros(group));
  }
}

IRON_INLINE void take_band(const uint8_t *x, unsigned slices, Work &work) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, slice, at_least(slices, kLeastTurns)) { // x is whole records
    const Tiles tiles = load_rows(x + slice * kSlice, kPitch);
    IRON_UNROLL
    for (unsigned s = 0; s < 4; ++s)
      store(work.x[slice][s], tiles.tile[s]);
  }
  if constexpr (kShort)
    store(work.x_scales[0], scales_by_slice(x, kPitch));
}

// A band's activations for Count tiles of K.
template <unsigned Count> class Rows {
  Tile tiles[Count];
  const uintptr_t first;

public:
  IRON_INLINE Rows(const Work &work, unsigned first_tile) : first(first_tile) {
    IRON_UNROLL
    for (unsigned s = 0; s < Count; ++s)
      tiles[s] = load<int8_t, 64>(work.x[0][0] + 64 * (first + s));
  }

  // Adds their products with the weights `tile(k / 8)`.
  template <class Weights> IRON_INLINE IntTile times(Weights tile, const IntTile &sums) const {
    Band c(sums);
    IRON_UNROLL
    for (unsigned s = 0; s < Count; ++s)
      c.mac(tiles[s], tile(first + s));
    return c.to_accum();
  }
};

// Of channels 8j and up. The mask changes nothing, but a CPU can sum codes that are known to be small in
// int16.
IRON_INLINE auto weights(const Work &work, unsigned j) {
  return [&work, j](uintptr_t s) IRON_ALWAYS {
    const CodeTile codes = load<Code, 64>(work.weights[0][0][j] + 64 * kTilesPerBand * s);
    return IRON_BITS < 8 ? aie::bit_and(Code(kCodeMask), codes) : codes;
  };
}

IRON_INLINE auto flat(const CodeTile &tile) {
  return [tile](uintptr_t) IRON_ALWAYS { return tile; };
}

IRON_INLINE void add_integers(const Work &work, unsigned slices, uint8_t *sums) {
  IntTile totals[kTilesPerBand];
  IRON_UNROLL
  for (unsigned j = 0; j < kTilesPerBand; ++j)
    totals[j] = IntTile(load<int32_t, 64>(sums + 256 * j));
  for_any_turns(slices, [&](unsigned slice) IRON_ALWAYS {
    const Rows<4> rows(work, 4 * slice);
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      totals[j] = rows.times(weights(work, j), totals[j]);
  });
  IRON_UNROLL
  for (unsigned j = 0; j < kTilesPerBand; ++j)
    store(sums + 256 * j, totals[j].to_vector<int32_t>());
}

// Eight channels' limbs, in each of four rows.
template <unsigned N> IRON_INLINE Limbs<N> channel_limbs(const uint8_t *from) {
  Limbs<N> limbs;
  IRON_UNROLL
  for (unsigned i = 0; i < N; ++i)
    limbs.limb[i] = load<bfloat16, 8>(from + 64 * i).grow_replicate<kLanes>();
  return limbs;
}

IRON_INLINE void add_exact(const WideSum &values, const WideSum &x_sums, const uint8_t *factors,
                           uint8_t *sums) {
  IRON_UNROLL
  for (unsigned half = 0; half < 2; ++half, sums += 128) {
    Sum total(load<float>(sums));
    if constexpr (IRON_OFFSETS)
      total = add_product<1>(total, split<2>(x_sums.extract<kLanes>(half)),
                             channel_limbs<2>(factors + kOffsetsAt));
    total = add_product<1>(total, split<2>(values.extract<kLanes>(half)), channel_limbs<kLimbs>(factors));
    store(sums, total.to_vector<float>());
  }
}

IRON_INLINE CodeTile zero_points(const uint8_t *factors, unsigned j) {
  if constexpr (kSeparateZeros)
    return spread(load<int8_t>(factors + kOffsetsAt)).tile[j].cast_to<Code>();
  else
    return aie::broadcast<Code, 64>(kCentre);
}

// For spans of several slices.
IRON_INLINE void add_groups(const Work &work, unsigned slices, uint8_t *sums) {
  constexpr unsigned kZeroTiles = kSeparateZeros ? kTilesPerBand : 1;
  IRON_NO_UNROLL
  for (unsigned first = 0, group = 0; first < slices; first += kSlicesPerSpan, ++group) {
    const uint8_t *factors = work.factors[group];
    IntTile products[kTilesPerBand], zeros[kTilesPerBand];
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      products[j] = zeros[j] = magic<64>().cast_to<acc32>();
    IRON_LOOP (i, at_most(slices - first, kSlicesPerSpan)) {
      const Rows<4> rows(work, 4 * (first + i));
      IRON_UNROLL
      for (unsigned j = 0; j < kTilesPerBand; ++j) {
        products[j] = rows.times(weights(work, j), products[j]);
        if (kCentre != 0 && j < kZeroTiles)
          zeros[j] = rows.times(flat(zero_points(factors, j)), zeros[j]);
      }
    }
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      add_exact(difference(products[j], zeros[j % kZeroTiles]), {}, factors + 16 * j, sums + 256 * j);
  }
}

IRON_INLINE void add_spans(const Work &work, unsigned slices, uint8_t *sums) {
  constexpr unsigned kTiles = kSpan / 8;
  IRON_LOOP (span, slices * kSpansPerSlice) {
    const unsigned first = span * kTiles;
    const uint8_t *factors = work.factors[8 * first / IRON_GROUP];
    const Rows<kTiles> rows(work, first);
    const IntTile start = magic<64>().cast_to<acc32>();
    IntTile zeros = start;
    if constexpr (kCentre != 0 && !kSeparateZeros)
      zeros = rows.times(flat(zero_points(factors, 0)), start);
    const WideSum x_sums = IRON_OFFSETS ? difference(zeros, start) : aie::zeros<accfloat, 64>();
    WideBf16 x_scales = aie::zeros<bfloat16, 64>(), scaled_sums = x_scales;
    if constexpr (kShort) {
      x_scales = along_rows(work.x_scales[first / 4]);
      if constexpr (IRON_OFFSETS)
        scaled_sums = aie::mul(x_sums.to_vector<bfloat16>(), x_scales).to_vector<bfloat16>();
    }
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j) {
      if constexpr (kSeparateZeros)
        zeros = rows.times(flat(zero_points(factors, j)), start);
      const WideSum values = difference(rows.times(weights(work, j), start), zeros);
      if constexpr (kShort)
        add_short(values, x_scales, scaled_sums, factors + 16 * j, sums + 256 * j);
      else
        add_exact(values, x_sums, factors + 16 * j, sums + 256 * j);
    }
  }
}

} // namespace

extern "C" void IRON_TAGGED(int8_expand)(Input w, Output work_bytes, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Work &work = *reinterpret_cast<Work *>(work_bytes);
  if constexpr (IRON_ROW_MAJOR) {
    w += state.command.half * kLanes * kPitch;
    IRON_PIPELINE_AT_LEAST (kTilesPerBand, i, state.slices() * kTilesPerBand) {
      const unsigned slice = i / kTilesPerBand, j = i % kTilesPerBand;
      const Tiles tiles = load_rows(w + 8 * j * kPitch + slice * kSlice, kPitch);
      IRON_UNROLL
      for (unsigned s = 0; s < 4; ++s)
        store(work.weights[slice][s][j], aie::transpose(tiles.tile[s], 8, 8));
    }
  } else {
    Record::Room room;
    const Record record(w, state, room);
    expand_codes(record, work);
    if constexpr (kHasGroupScales)
      expand_factors(record, work);
  }
}

extern "C" void IRON_TAGGED(int8_gemm)(Input x, Output work_bytes, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Work &work = *reinterpret_cast<Work *>(work_bytes);
  const unsigned slices = state.slices();
  sums += state.part * kBandSumsBytes;
  if (kActivations == Activations::kRow && state.is_first_record()) {
    IRON_NO_UNROLL
    for (unsigned row = 0; row < kBandRows; ++row)
      state.keep_row_scale(state.part * kBandRows + row, x + row * kPitch);
  }
  take_band(x, slices, work);
  if constexpr (kIntegerSums)
    add_integers(work, slices, sums);
  else if constexpr (kSlicesPerSpan > 1)
    add_groups(work, slices, sums);
  else
    add_spans(work, slices, sums);
  state.next_part();
}
