// One row of bf16 activations times one record of weights.
// Channels lie across the lanes, so no sum is horizontal, and a scale is applied once a group.
#define IRON_READS_AHEAD 8192
#include <iron/weight_only.h>

using namespace iron;

namespace {

// The sums of one group, with those of even and of odd k side by side.
class GroupSums {
  Sum halves[2] = {aie::zeros<accfloat, kLanes>(), aie::zeros<accfloat, kLanes>()};
  Sum activations = aie::zeros<accfloat, kLanes>();

  IRON_INLINE static Limbs<2> by_channel(const Sum &left, const Sum &right) {
    const auto [even, odd] = aie::interleave_unzip(left.to_vector<float>(), right.to_vector<float>(), 1);
    return split<2>(aie::add(Sum(even), Sum(odd)));
  }

public:
  IRON_INLINE void add(const Levels &weights, int32_t pair) {
    const Bf16 x = aie::broadcast<int32_t, kLanes / 2>(pair).cast_to<bfloat16>();
    IRON_UNROLL
    for (unsigned i = 0; i < 2; ++i)
      halves[i] = aie::mac(halves[i], weights.half[i], x);
    if constexpr (IRON_OFFSETS)
      activations = aie::mac(activations, x, constant<kOne>());
  }

  IRON_INLINE Sum scaled(const Record &record, unsigned group) const {
    const Sum value = product<1>(by_channel(halves[0], halves[1]), record.scale(group));
    if constexpr (IRON_OFFSETS)
      return add_product<1>(value, by_channel(activations, activations), split<2>(record.offset(group)));
    else
      return value;
  }
};

} // namespace

extern "C" void IRON_TAGGED(weight_only_gemv)(Input x, Input w, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Record::Room room;
  const Record record(w, state, room);
  const int32_t *pairs = reinterpret_cast<const int32_t *>(x);
  sums += state.part * kRowSumsBytes;
  Sum total(load<float>(sums));
  IRON_NO_UNROLL
  for (unsigned slice = 0, group = 0; slice < record.slices; group += kSpansPerSlice) {
    const unsigned end = slice + kSlicesPerGroup < record.slices ? slice + kSlicesPerGroup : record.slices;
    const Decoder decode(record, group);
    GroupSums spans[kSpansPerSlice];
    IRON_NO_UNROLL
    for (; slice < end; ++slice, pairs += kSlice / 2) {
      IRON_PIPELINE (pair, 8) {
        const auto [first, second] = decode(record.codes(slice), pair);
        spans[0].add(first, pairs[pair]);
        spans[kSpansPerSlice - 1].add(second, pairs[8 + pair]);
      }
    }
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half)
      total = aie::add(total, spans[half].scaled(record, group + half));
  }
  store(sums, total.to_vector<float>());
  state.next_part();
}
