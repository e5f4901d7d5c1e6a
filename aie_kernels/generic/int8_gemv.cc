// One row of int8 activations times one record of integer weights.
// Codes are multiplied as they are stored. Zero points and offsets then multiply the sums of x.
#define IRON_READS_AHEAD 8192
#include <iron/int8_matmul.h>

using namespace iron;

namespace {

// The smallest mmul has two rows, so the row stands in it twice.
template <class Code> using Row = aie::mmul<2, 8, 8, int8_t, Code>;

template <class Product> IRON_INLINE aie::vector<int32_t, 8> first_row(const Product &c) {
  return c.template to_vector<int32_t>().template extract<8>(0);
}

// The sums of x, for each slice or each half of one: [half][slice].
class ActivationSums {
  alignas(64) int32_t codes[16];
  alignas(64) int16_t scaled[kLanes];

public:
  IRON_INLINE explicit ActivationSums(const uint8_t *x) {
    if constexpr (kMidpoint == 0 && !IRON_ZEROS)
      return;
    const Tiles tiles = to_tiles(load<int8_t, 64>(x), load<int8_t, 64>(x + 64), load<int8_t, 64>(x + 128),
                                 load<int8_t, 64>(x + 192));
    Row<int8_t> c[kSpansPerSlice];
    IRON_UNROLL
    for (unsigned s = 0; s < 4; ++s)
      c[s * kSpansPerSlice / 4].mac(aie::broadcast<int8_t, 16>(1), aie::transpose(tiles.tile[s], 8, 8));
    const auto sums = aie::concat(first_row(c[0]), first_row(c[kSpansPerSlice - 1]));
    store(reinterpret_cast<uint8_t *>(codes), sums);
    if constexpr (kShort && IRON_OFFSETS) {
      const Bf16 scales = upper_halves(load<int16_t, 16>(x + kActivationScalesAt).grow_replicate<64>());
      const Bf16 products = narrow(aie::mul(narrow(as_floats(IntSum(aie::concat(sums, sums)))), scales));
      store_halves(reinterpret_cast<uint8_t *>(scaled), as_bits(products));
    }
  }

  IRON_INLINE int32_t operator()(unsigned slice, unsigned half) const { return codes[8 * half + slice]; }
  IRON_INLINE Bf16 times_scale(unsigned slice, unsigned half) const {
    return as_bf16(aie::broadcast<int16_t, kLanes>(scaled[8 * half + slice]));
  }
};

struct Products {
  IntSum span[kSpansPerSlice];
};

IRON_INLINE Products multiply_slice(const uint8_t *x, const uint8_t *codes) {
  aie::vector<int8_t, 16> a[4];
  IRON_UNROLL
  for (unsigned s = 0; s < 4; s += 2) {
    const auto values = load<int8_t, 16>(x + 8 * s);
    const auto [first, second] = aie::interleave_zip(values, values, 8);
    a[s] = first, a[s + 1] = second;
  }
  aie::vector<int32_t, 8> rows[kSpansPerSlice][kTilesPerBand];
  IRON_UNROLL
  for (unsigned j = 0; j < kTilesPerBand; ++j) {
    Row<Code> c[kSpansPerSlice];
    IRON_UNROLL
    for (unsigned s = 0; s < 2; ++s) {
      const auto [first, second] = load_pair<IRON_BITS>(codes, kTilesPerBand * s + j);
      c[0].mac(a[s], aie::transpose(first.cast_to<Code>(), 8, 8));
      c[kSpansPerSlice - 1].mac(a[s + 2], aie::transpose(second.cast_to<Code>(), 8, 8));
    }
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half)
      rows[half][j] = first_row(c[half]);
  }
  Products products;
  IRON_UNROLL
  for (unsigned half = 0; half < kSpansPerSlice; ++half)
    products.span[half] = IntSum(aie::concat(rows[half][0], rows[half][1], rows[half][2], rows[half][3]));
  return products;
}

// The sums of x * (code - zero point), as floats.
IRON_INLINE Sum centred(const IntSum &products, int32_t x_sum, const Record &record, unsigned group) {
  if constexpr (IRON_ZEROS)
    return as_floats(aie::sub(products, aie::mul(record.zeros(group).unpack(), i16(x_sum))));
  else if constexpr (kMidpoint == 0)
    return as_floats(products);
  else
    return from_biased(
        aie::add(products, IntSum(aie::broadcast<int32_t, kLanes>((kMagic << 16) - kMidpoint * x_sum))));
}

IRON_INLINE Sum add_exact(Sum total, const IntSum &products, int32_t x_sum, const Record &record,
                          unsigned group) {
  if constexpr (IRON_OFFSETS) {
    const Sum sum = as_floats(IntSum(aie::broadcast<int32_t, kLanes>(x_sum)));
    total = add_product<1>(total, split<2>(sum), split<2>(record.offset(group)));
  }
  return add_product<1>(total, split<2>(centred(products, x_sum, record, group)), record.scale(group));
}

IRON_INLINE void add_integers(const uint8_t *x, const Record &record, uint8_t *sums) {
  IntSum total(load<int32_t>(sums));
  IRON_LOOP (slice, record.slices)
    total = aie::add(total, multiply_slice(x + slice * kSlice, record.codes(slice)).span[0]);
  store(sums, total.to_vector<int32_t>());
}

// For spans of several slices.
IRON_INLINE void add_groups(const uint8_t *x, const Record &record, uint8_t *sums) {
  const ActivationSums x_sums(x);
  Sum total(load<float>(sums));
  IRON_NO_UNROLL
  for (unsigned first = 0, group = 0; first < record.slices; first += kSlicesPerSpan, ++group) {
    IntSum products = aie::zeros<acc32, kLanes>();
    int32_t x_sum = 0;
    IRON_LOOP (i, at_most(record.slices - first, kSlicesPerSpan)) {
      const unsigned slice = first + i;
      products = aie::add(products, multiply_slice(x + slice * kSlice, record.codes(slice)).span[0]);
      x_sum += x_sums(slice, 0);
    }
    total = add_exact(total, products, x_sum, record, group);
  }
  store(sums, total.to_vector<float>());
}

// Two levels of scales: the record's own wait for its end. Both parts of an offset multiply the same rounded
// sum of x, so they cancel as they should.
IRON_INLINE void add_sub_scaled(const uint8_t *x, const Record &record, uint8_t *sums) {
  const ActivationSums x_sums(x);
  const bfloat16 *x_scales = reinterpret_cast<const bfloat16 *>(x + kActivationScalesAt) + 1;
  Sum scaled = aie::zeros<accfloat, kLanes>(), midpoints = scaled, minima = scaled;
  IRON_LOOP (slice, record.slices) {
    const Products products = multiply_slice(x + slice * kSlice, record.codes(slice));
    const Bf16 x_scale = aie::broadcast<bfloat16, kLanes>(x_scales[2 * slice]);
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half) {
      const unsigned group = kSpansPerSlice * slice + half;
      const Bf16 value = narrow(centred(products.span[half], x_sums(slice, half), record, group));
      const Bf16 sub_scale = record.sub_factor(group);
      scaled = aie::mac(scaled, value, narrow(aie::mul(sub_scale, x_scale)));
      if constexpr (IRON_OFFSETS) {
        const Bf16 x_sum = x_sums.times_scale(slice, half);
        midpoints = aie::mac(midpoints, sub_scale, x_sum);
        minima = aie::mac(minima, record.sub_factor(kBlockGroups + group), x_sum);
      }
    }
  }
  Sum total(load<float>(sums));
  if constexpr (IRON_OFFSETS) {
    scaled = aie::add(scaled, times_midpoint(midpoints));
    total = add_product<1>(total, split<2>(minima), record.block_offset);
  }
  store(sums, add_product<1>(total, split<2>(scaled), record.block_scale).to_vector<float>());
}

IRON_INLINE void add_slices(const uint8_t *x, const Record &record, uint8_t *sums) {
  const ActivationSums x_sums(x);
  const bfloat16 *x_scales = reinterpret_cast<const bfloat16 *>(x + kActivationScalesAt) + 1;
  Sum total(load<float>(sums));
  IRON_LOOP (slice, record.slices) {
    const Products products = multiply_slice(x + slice * kSlice, record.codes(slice));
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half) {
      const unsigned group = (slice * kSlice + half * kSpan) / IRON_GROUP;
      if constexpr (kShort) {
        Bf16 scale = aie::broadcast<bfloat16, kLanes>(x_scales[2 * slice]);
        if constexpr (kHasGroupScales)
          scale = narrow(aie::mul(record.scale(group).limb[0], scale));
        total =
            aie::mac(total, narrow(centred(products.span[half], x_sums(slice, half), record, group)), scale);
        if constexpr (IRON_OFFSETS)
          total = aie::mac(total, narrow(record.offset(group)), x_sums.times_scale(slice, half));
      } else {
        total = add_exact(total, products.span[half], x_sums(slice, half), record, group);
      }
    }
  }
  store(sums, total.to_vector<float>());
}

} // namespace

extern "C" void IRON_TAGGED(int8_gemv)(Input x, Input w, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Record::Room room;
  const Record record(w, state, room);
  sums += state.part * kRowSumsBytes;
  if (kActivations == Activations::kRow && state.is_first_record())
    state.keep_row_scale(state.part, x);
  if constexpr (kIntegerSums)
    add_integers(x, record, sums);
  else if constexpr (kSlicesPerSpan > 1)
    add_groups(x, record, sums);
  else if constexpr (!kShort || !kTwoLevels)
    add_slices(x, record, sums);
  else if (record.slices > 0)
    add_sub_scaled(x, record, sums);
  state.next_part();
}
