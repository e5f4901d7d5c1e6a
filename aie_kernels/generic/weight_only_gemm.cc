// Bands of bf16 activations times one record of weights, which is first dequantized.
#include <iron/bf16_tiles.h>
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

} // namespace

extern "C" void IRON_TAGGED(weight_only_expand)(Input w, Output expanded, Output state_bytes) {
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
      store_quad<false>(expanded, slice * kSlice + 2 * pair, upper.first, lower.first, first);
      store_quad<false>(expanded, slice * kSlice + 2 * pair + 16, upper.second, lower.second, second);
    }
  }
}

extern "C" void IRON_TAGGED(weight_only_gemm)(Input x, Input expanded, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  if (state.slices() > 0) // else the record holds only the bias
    add_band<false>(sums + state.part * kBandSumsBytes, x, kPitch, expanded, state.slices() * kSlice / 2);
  state.next_part();
}
