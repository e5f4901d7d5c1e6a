// Bands of bf16 activations times one record of weights, which is first dequantized to 8x8 tiles
// [k][channel], ordered [k / 8][channel / 8].
#include <iron/weight_only.h>

using namespace iron;

namespace {

constexpr unsigned kPitch = kSlices * kSlice * 2;

class Factors {
  Limbs<kScaleLimbs> scale;
  Sum offset;

public:
  IRON_INLINE Factors(const Record &record, unsigned group) : scale(record.scale(group)) {
    if constexpr (IRON_OFFSETS)
      offset = record.offset(group);
  }

  IRON_INLINE Bf16 operator()(const Bf16 &levels) const {
    if constexpr (IRON_OFFSETS)
      return narrow(add_product<1>(offset, Limbs<1>{levels}, scale));
    else
      return scaled(levels, scale);
  }
};

// Four values of K, from `k`, into the four tiles that hold them.
IRON_INLINE void store_quad(uint8_t *tiles, unsigned k, const Levels &upper, const Levels &lower,
                            const Factors &factors) {
  const auto rows = [&](const Levels &pair) IRON_ALWAYS {
    const auto [even, odd] = aie::interleave_unzip(pair.half[0], pair.half[1], 1);
    const auto [left, right] = aie::interleave_zip(factors(even), factors(odd), 8);
    return Levels{left, right};
  };
  const Levels first = rows(upper), second = rows(lower);
  uint8_t *to = tiles + k / 8 * 512 + k % 8 * 16;
  IRON_UNROLL
  for (unsigned half = 0; half < 2; ++half) {
    const auto [left, right] = aie::interleave_zip(first.half[half], second.half[half], 16);
    store(to + 256 * half, left);
    store(to + 256 * half + 128, right);
  }
}

// Eight values of each of four rows.
IRON_INLINE Bf16 load_tile(const uint8_t *x) {
  const auto row = [=](unsigned i) IRON_ALWAYS { return load<bfloat16, 8>(x + i * kPitch); };
  return aie::concat(row(0), row(1), row(2), row(3));
}

} // namespace

extern "C" void IRON_TAGGED(weight_only_expand)(Input w, Output tiles, Output state_bytes) {
  const Modes modes;
  Record::Room room;
  const Record record(w, State::at(state_bytes), room);
  IRON_NO_UNROLL
  for (unsigned slice = 0; slice < record.slices; ++slice) {
    const unsigned group = slice * kSlice / IRON_GROUP;
    const Decoder decode(record, group);
    const Factors first(record, group), second = kSpansPerSlice == 1 ? first : Factors(record, group + 1);
    IRON_PIPELINE (quad, 4) {
      const unsigned pair = 2 * quad;
      const LevelPair upper = decode(record.codes(slice), pair),
                      lower = decode(record.codes(slice), pair + 1);
      store_quad(tiles, slice * kSlice + 2 * pair, upper.first, lower.first, first);
      store_quad(tiles, slice * kSlice + 2 * pair + 16, upper.second, lower.second, second);
    }
  }
}

extern "C" void IRON_TAGGED(weight_only_gemm)(Input x, Input tiles, Output sums, Output state_bytes) {
  using Mmul = aie::mmul<4, 8, 8, bfloat16, bfloat16>;
  State &state = State::at(state_bytes);
  if (state.slices() == 0) // the record holds only the bias
    return state.next_part();
  sums += state.part * kBandSumsBytes;
  Mmul c[kTilesPerBand][2];
  IRON_UNROLL
  for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
    c[i / 2][i % 2] = Mmul(load<float>(sums + 128 * i));
  IRON_PIPELINE_AT_LEAST (4, k, 4 * state.slices()) {
    const Bf16 upper = load_tile(x + 16 * k), lower = load_tile(x + 16 * k + 4 * kPitch);
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j, tiles += 128) {
      const auto b = load<bfloat16, 64>(tiles);
      c[j][0].mac(upper, b);
      c[j][1].mac(lower, b);
    }
  }
  IRON_UNROLL
  for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
    store(sums + 128 * i, c[i / 2][i % 2].to_vector<float>());
  state.next_part();
}
