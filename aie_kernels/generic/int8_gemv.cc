// Up to IRON_ROWS rows of int8 activations, one after another, times one record of integer weights.
// Codes are multiplied as they are stored. Zero points and offsets then multiply the sums of x.
#include <iron/int8_matmul.h>

#ifdef IRON_TWINS
#include <twins/slice_product.hpp>
#endif

using namespace iron;

namespace {

constexpr unsigned kPitch = kActivations == Activations::kPlain ? kSlices * kSlice : kQuantizedBytes;

// One row makes no loop, so that the loop around it can be pipelined.
template <class Body> IRON_INLINE void for_each_row(unsigned rows, Body body) {
  if constexpr (IRON_ROWS == 1) {
    body(0);
  } else {
    IRON_LOOP (row, rows)
      body(row);
  }
}

// A slice's codes. Several rows unpack them once, and one row as it goes, which takes fewer registers.
class SliceCodes {
  const uint8_t *const packed;
  CodePair unpacked[8];

public:
  IRON_INLINE explicit SliceCodes(const uint8_t *packed) : packed(packed) {
    if constexpr (IRON_ROWS > 1) {
      IRON_UNROLL
      for (unsigned pair = 0; pair < 8; ++pair)
        unpacked[pair] = load_pair<IRON_BITS>(packed, pair);
    }
  }

  IRON_INLINE CodePair operator[](unsigned pair) const {
    return IRON_ROWS > 1 ? unpacked[pair] : load_pair<IRON_BITS>(packed, pair);
  }
};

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
  IRON_INLINE void set(const uint8_t *x) {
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

IRON_INLINE Products multiply_slice(const uint8_t *x, const SliceCodes &codes) {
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
      const auto [first, second] = codes[kTilesPerBand * s + j];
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
    total = aie::add(total, multiply_slice(x + slice * kSlice, SliceCodes(record.codes(slice))).span[0]);
  store(sums, total.to_vector<int32_t>());
}

// For spans of several slices.
IRON_INLINE void add_groups(const uint8_t *x, const Record &record, uint8_t *sums) {
  ActivationSums x_sums;
  x_sums.set(x);
  Sum total(load<float>(sums));
  IRON_NO_UNROLL
  for (unsigned first = 0, group = 0; first < record.slices; first += kSlicesPerSpan, ++group) {
    IntSum products = aie::zeros<acc32, kLanes>();
    int32_t x_sum = 0;
    IRON_LOOP (i, at_most(record.slices - first, kSlicesPerSpan)) {
      const unsigned slice = first + i;
      products =
          aie::add(products, multiply_slice(x + slice * kSlice, SliceCodes(record.codes(slice))).span[0]);
      x_sum += x_sums(slice, 0);
    }
    total = add_exact(total, products, x_sum, record, group);
  }
  store(sums, total.to_vector<float>());
}

// One slice of the weights, ready for any rows of x.
class SliceProduct {
  const Record &record;
  const unsigned slice;
  const SliceCodes codes;
  Bf16 scales[kSpansPerSlice], offsets[kSpansPerSlice];

  IRON_INLINE unsigned group_of(unsigned half) const { return (slice * kSlice + half * kSpan) / IRON_GROUP; }

public:
  IRON_INLINE SliceProduct(const Record &record, unsigned slice)
      : record(record), slice(slice), codes(record.codes(slice)) {
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half) {
      if constexpr (kShort && kHasGroupScales)
        scales[half] = record.short_scale(group_of(half));
      if constexpr (kShort && IRON_OFFSETS)
        offsets[half] = narrow(record.offset(group_of(half)));
    }
  }

  static constexpr unsigned kRowsAtOnce = 1;

  // Multiplies it by one row's part of x, scales the products, and adds them to the row's sums.
  IRON_INLINE void add_to(uint8_t *sums, const uint8_t *x, const ActivationSums *all_x_sums) const {
    const ActivationSums &x_sums = *all_x_sums;
    const bfloat16 *x_scales = reinterpret_cast<const bfloat16 *>(x + kActivationScalesAt) + 1;
    const Products products = multiply_slice(x + slice * kSlice, codes);
    Sum total(load<float>(sums));
    IRON_UNROLL
    for (unsigned half = 0; half < kSpansPerSlice; ++half) {
      const unsigned group = group_of(half);
      if constexpr (kShort) {
        Bf16 scale = aie::broadcast<bfloat16, kLanes>(x_scales[2 * slice]);
        if constexpr (kHasGroupScales)
          scale = narrow(aie::mul(scales[half], scale));
        total =
            aie::mac(total, narrow(centred(products.span[half], x_sums(slice, half), record, group)), scale);
        if constexpr (IRON_OFFSETS)
          total = aie::mac(total, offsets[half], x_sums.times_scale(slice, half));
      } else {
        total = add_exact(total, products.span[half], x_sums(slice, half), record, group);
      }
    }
    store(sums, total.to_vector<float>());
  }
};

template <class XSums, class Product>
IRON_INLINE void add_slices(const uint8_t *x, unsigned rows, const Record &record, uint8_t *sums) {
  // Rows come in whole bands, so those that fill up the last few are there, as junk.
  constexpr unsigned kAtOnce = Product::kRowsAtOnce;
  const unsigned turns = (rows + kAtOnce - 1) / kAtOnce;
  XSums x_sums[IRON_ROWS];
  for_each_row(turns * kAtOnce, [&](unsigned row) IRON_ALWAYS { x_sums[row].set(x + row * kPitch); });
  IRON_LOOP (slice, record.slices) {
    const Product product(record, slice);
    for_each_row(turns, [&](unsigned turn) IRON_ALWAYS {
      const uintptr_t row = turn * kAtOnce;
      product.add_to(sums + row * kRowSumsBytes, x + row * kPitch, x_sums + row);
    });
  }
}

} // namespace

extern "C" void IRON_TAGGED(int8_gemv)(Input x, Input w, Output sums, Output state_bytes) {
  const Modes modes;
  State &state = State::at(state_bytes);
  Record::Room room;
  const Record record(w, state, room);
  const unsigned rows = state.rows(), first_row = state.first_row();
  sums += first_row * kRowSumsBytes;
  for_each_row(rows, [&](unsigned row) IRON_ALWAYS {
    if (kActivations == Activations::kRow && state.is_first_record())
      state.keep_row_scale(first_row + row, x + row * kPitch);
    if constexpr (kIntegerSums)
      add_integers(x + row * kPitch, record, sums + row * kRowSumsBytes);
    else if constexpr (kSlicesPerSpan > 1)
      add_groups(x + row * kPitch, record, sums + row * kRowSumsBytes);
  });
#ifdef IRON_TWINS
  if constexpr (kShort)
    add_slices<twins::ActivationSums, twins::SliceProduct>(x, rows, record, sums);
  else
#endif
      if constexpr (!kIntegerSums && kSlicesPerSpan == 1)
    add_slices<ActivationSums, SliceProduct>(x, rows, record, sums);
  state.next_part();
}
