// Bands of int8 activations times one record of integer weights, which is first expanded to bytes.
// With IRON_ROW_MAJOR the weights are no record, but 64 plain rows of 256 bytes.
#include <iron/int8_tiles.h>

using namespace iron;

namespace {

constexpr bool kSeparateZeros = IRON_ZEROS && IRON_BITS == 8; // int8 has no room to subtract them

// With short spans, codes are expanded less their zero point. With long ones they stay unsigned, which a CPU
// multiplies faster, and the zero point gets a product of its own. Groups' own ones are then moved to 16.
constexpr bool kIsCentred = kShort && !kSeparateZeros;
constexpr int kCentre = kIsCentred ? 0 : IRON_ZEROS ? 16 : kMidpoint;
constexpr int kCodeMask = (IRON_ZEROS ? 32 : 1 << IRON_BITS) - 1;
constexpr unsigned kPitch = kActivations == Activations::kPlain ? kSlices * kSlice : kQuantizedBytes;

struct Work {
  uint8_t weights[kSlices][4][kTilesPerBand][64]; // tiles [k][channel]
  uint8_t x[kSlices][4][64];                      // tiles [row][k]
  uint8_t x_scales[kSlices][128];                 // bf16 tiles, with each row's own in all of it
  uint8_t factors[2 * kSlices][kGroupBytes];      // Only groups of 16 need the second half.
  uint8_t scaled_sums[2 * kSlices]
                     [128]; // For offsets: tiles of a span's codes times kMidpoint and x's scale.
};

// A format that needs neither of those has no room for them.
static_assert(sizeof(Work) == 17408 && __builtin_offsetof(Work, factors[kSlices]) == 13312);

IRON_INLINE void expand_codes(const Record &record, Work &work) {
  IRON_LOOP (slice, record.slices) {
    const Tiles zeros = spread(aie::sub(record.zeros(slice * kSlice / IRON_GROUP), int8_t(kCentre)));
    const auto tile = [&](const Codes &codes, unsigned j) IRON_ALWAYS {
      const Tile turned = aie::transpose(codes.cast_to<int8_t>(), 8, 8);
      if constexpr (IRON_ZEROS && !kSeparateZeros)
        return aie::sub(turned, zeros.tile[j]);
      else
        return kCentre == kMidpoint || kSeparateZeros ? turned : aie::sub(turned, int8_t(kMidpoint));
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
    if constexpr (kSeparateZeros) { // each tile's eight stand there twice, as no load takes fewer than 16
      const auto [left, right] = aie::interleave_zip(record.zeros(group), record.zeros(group), 8);
      store(to + kOffsetsAt, aie::concat(left, right));
    }
  }
}

IRON_INLINE void take_band(const uint8_t *x, unsigned slices, Work &work) {
  alignas(64) uint8_t scales[kSlices][kBandRows * 2];
  if constexpr (kShort)
    store(scales[0], scales_by_slice(x, kPitch));
  IRON_PIPELINE_AT_LEAST (kLeastTurns, slice, at_least(slices, kLeastTurns)) { // x is whole records
    const Tiles tiles = load_rows(x + slice * kSlice, kPitch);
    IRON_UNROLL
    for (unsigned s = 0; s < 4; ++s)
      store(work.x[slice][s], tiles.tile[s]);
    if constexpr (kShort) {
      const WideBf16 x_scales = along_rows(scales[slice]);
      store(work.x_scales[slice], x_scales);
      IRON_UNROLL
      for (unsigned half = 0; half < (IRON_OFFSETS ? kSpansPerSlice : 0); ++half)
        store(work.scaled_sums[slice * kSpansPerSlice + half],
              scaled_sums(times_midpoint(tiles, half), x_scales));
    }
  }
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
    return load<Code, 16>(factors + kOffsetsAt + 16 * j).template grow_replicate<64>();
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

// For spans of a slice or less, and a scale for each row of x.
IRON_INLINE void add_spans(const Work &work, unsigned slices, uint8_t *sums) {
  IRON_LOOP (span, slices * kSpansPerSlice) {
    const unsigned first = span * kSpanTiles;
    const uint8_t *factors = work.factors[8 * first / IRON_GROUP];
    const Rows<kSpanTiles> rows(work, first);
    const IntTile start = magic<64>().cast_to<acc32>();
    IntTile zeros = start;
    if constexpr (kCentre != 0 && !kSeparateZeros)
      zeros = rows.times(flat(zero_points(factors, 0)), start);
    const WideSum x_sums = IRON_OFFSETS ? difference(zeros, start) : aie::zeros<accfloat, 64>();
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j) {
      if constexpr (kSeparateZeros)
        zeros = rows.times(flat(zero_points(factors, j)), start);
      add_exact(difference(rows.times(weights(work, j), start), zeros), x_sums, factors + 16 * j,
                sums + 256 * j);
    }
  }
}

// For a scale for each slice of x. A tile of sums stays in its register through the record.
IRON_INLINE void add_short_spans(const Work &work, unsigned slices, uint8_t *sums) {
  using SignedBand = aie::mmul<kBandRows, 8, 8, int8_t, int8_t>;
  const IntTile start = magic<64>().cast_to<acc32>();
  IRON_NO_UNROLL
  for (unsigned j = 0; j < kTilesPerBand; ++j) {
    WideSum total(load<float, 64>(sums + 256 * j));
    for_any_turns(slices * kSpansPerSlice, [&](unsigned span) IRON_ALWAYS {
      const uint8_t *factors = work.factors[span * kSpan / IRON_GROUP];
      SignedBand products(start), zeros(start);
      IRON_UNROLL
      for (unsigned s = 0; s < kSpanTiles; ++s) {
        const uintptr_t k = span * kSpanTiles + s;
        const Tile x = load<int8_t, 64>(work.x[0][0] + 64 * k);
        products.mac(x, load<int8_t, 64>(work.weights[0][0][j] + 64 * kTilesPerBand * k));
        if constexpr (kSeparateZeros)
          zeros.mac(x, zero_points(factors, j).cast_to<int8_t>());
      }
      const auto x_scales = load<bfloat16, 64>(work.x_scales[span / kSpansPerSlice]);
      const auto x_sums = IRON_OFFSETS ? load<bfloat16, 64>(work.scaled_sums[span]) : x_scales;
      total = add_short(total, difference(products.to_accum(), zeros.to_accum()), x_scales, x_sums,
                        factors + 16 * j);
    });
    store(sums + 256 * j, total.to_vector<float>());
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
  else if constexpr (kShort)
    add_short_spans(work, slices, sums);
  else if constexpr (kSlicesPerSpan > 1)
    add_groups(work, slices, sums);
  else
    add_spans(work, slices, sums);
  state.next_part();
}
