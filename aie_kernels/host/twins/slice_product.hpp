// The twins of `ActivationSums` and `SliceProduct` in generic/int8_gemv.cc, for activations in groups of 32.
//
// A processor multiplies four neighbouring values of K in each lane, and has f32 arithmetic. So a slice's
// codes are put in that order once for all rows, and its sums are scaled with no limbs. One row takes the
// codes as they lie, with two lanes for each channel, and adds those at the end.
#pragma once

#include <iron/int8_matmul.h>

namespace iron::twins {
namespace {

using namespace aie::host;

constexpr unsigned kBlocks = kLanes / kDotLanes; // of channels, one to a register

// VNNI wants unsigned weights, so there a signed code gets 128 added, which then counts as its zero point.
#if defined(__AVX512VNNI__)
constexpr int kAdded = IRON_BITS == 8 ? 128 : 0;
using Byte = uint8;
#else
constexpr int kAdded = 0;
using Byte = Code;
#endif

// With offsets, the midpoint is a part of them.
constexpr int kZero = kAdded + (IRON_ZEROS || IRON_OFFSETS ? 0 : kMidpoint);

template <class T, unsigned N> AIE_INLINE lanes<T, N> read(const void *from) {
  lanes<T, N> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V> AIE_INLINE void write(void *to, V v) { __builtin_memcpy(to, &v, sizeof v); }

template <class V> AIE_INLINE V even(V a, V b) {
  return permute<kLength<V>, [](unsigned i) { return 2 * i; }>(a, b);
}

template <class V> AIE_INLINE V odd(V a, V b) {
  return permute<kLength<V>, [](unsigned i) { return 2 * i + 1; }>(a, b);
}

template <class V> AIE_INLINE auto neighbours_added(V v) {
  constexpr unsigned kHalf = kLength<V> / 2;
  return even(part<kHalf>(v, 0), part<kHalf>(v, 1)) + odd(part<kHalf>(v, 0), part<kHalf>(v, 1));
}

class ActivationSums {
  static constexpr unsigned kSpans = kSlices * kSpansPerSlice;

  // Sums each 16 of `Bytes` values.
  template <unsigned Bytes> AIE_INLINE static lanes<int32, Bytes / 4> fours(const uint8_t *x) {
    if constexpr (Bytes > kRegisterBytes) {
      return join(fours<Bytes / 2>(x), fours<Bytes / 2>(x + Bytes / 2));
    } else {
      ByteSums<uint8> sums;
      sums.add(read<int32, kDotLanes>(x), DotInts(0x01010101), 1);
      return sums.get();
    }
  }

public:
  int32 starts[kSpans]; // What a span's products begin at, which takes the zero point out.
  int32 sums[kSpans];
  float scaled[kSpans];

  AIE_INLINE void set(const uint8_t *x) {
    if constexpr (kZero || IRON_ZEROS || IRON_OFFSETS) {
      const auto halves = neighbours_added(neighbours_added(fours<kSlices * kSlice>(x)));
      const auto scales = read<float, kSlices>(x + kActivationScalesAt);
      if constexpr (kSpansPerSlice == 2)
        keep(halves, permute<kSpans, [](unsigned i) { return i / 2; }>(scales, scales));
      else
        keep(neighbours_added(halves), scales);
    }
  }

private:
  template <class Ints, class Floats> AIE_INLINE void keep(Ints spans, Floats scales) {
    if constexpr (kZero)
      write(starts, spans * -kZero);
    if constexpr (IRON_ZEROS)
      write(sums, spans);
    if constexpr (IRON_OFFSETS)
      write(scaled, convert<float>(spans) * scales);
  }
};

class SliceProduct {
  using Floats = lanes<float, kLanes>;
  static constexpr unsigned kQuads = kSlice / 4, kSpanQuads = kQuads / kSpansPerSlice;

  const unsigned slice;
  DotInts codes[kBlocks][kQuads];
  Floats scales[kSpansPerSlice], offsets[kSpansPerSlice];
  lanes<int32, kLanes> zeros[kSpansPerSlice];

  // A tile has 8 values of K for each of 8 channels, which are two quads.
  template <unsigned Eighth> AIE_INLINE void arrange(const Codes (&tiles)[kTilesPerBand]) {
    const auto all = reinterpret<int32>(
        join(join(tiles[0].lanes_, tiles[1].lanes_), join(tiles[2].lanes_, tiles[3].lanes_)) ^ uint8(kAdded));
    for_each<kBlocks>([&]<unsigned B>() IRON_ALWAYS {
      const DotInts first = part<kDotLanes>(all, 2 * B), second = part<kDotLanes>(all, 2 * B + 1);
      codes[B][2 * Eighth] = IRON_ROWS == 1 ? first : opaque(even(first, second));
      codes[B][2 * Eighth + 1] = IRON_ROWS == 1 ? second : opaque(odd(first, second));
    });
  }

  AIE_INLINE static Floats factor(const Record &record, unsigned group, bool is_offset) {
    if constexpr (kTwoLevels) {
      const auto sub = read<int8, kLanes>(record.sub_factors(is_offset * kBlockGroups + group));
      return load_f16(record.block_factors(is_offset)).lanes_ * convert<float>(sub);
    } else if constexpr (kScales == Scales::kF16) {
      return load_f16(record.scale_of(group) + is_offset * kBlockGroups * kScaleBytes).lanes_;
    } else if constexpr (kHasGroupScales) {
      const auto limbs = record.scale(group);
      return kScaleLimbs == 1 ? limbs.limb[0].floats_
                              : limbs.limb[0].floats_ + limbs.limb[kScaleLimbs - 1].floats_;
    } else {
      return 1;
    }
  }

  // Sums one row's products with a block of channels, over span H.
  template <unsigned H> AIE_INLINE DotInts of_one_row(const uint8_t *x, unsigned block) const {
    ByteSums<Byte> halves[2];
    for_each<kSpanQuads>([&]<unsigned Q>() IRON_ALWAYS {
      constexpr unsigned kQuad = H * kSpanQuads + Q;
      const lanes<int64_t, kDotLanes / 2> eight = reinterpret_cast<const int64_t *>(x)[kQuad / 2];
      halves[Q % 2].add_symmetric(reinterpret<int32>(eight), codes[block][kQuad], (1 << IRON_BITS) - 1);
    });
    const DotInts first = halves[0].get(), second = halves[1].get();
    return even(first, second) + odd(first, second);
  }

public:
  AIE_INLINE SliceProduct(const Record &record, unsigned slice) : slice(slice) {
    for_each<2>([&]<unsigned S>() IRON_ALWAYS {
      Codes first[kTilesPerBand], second[kTilesPerBand];
      for_each<kTilesPerBand>([&]<unsigned J>() IRON_ALWAYS {
        const CodePair pair = load_pair<IRON_BITS>(record.codes(slice), kTilesPerBand * S + J);
        first[J] = pair.first, second[J] = pair.second;
      });
      arrange<S>(first);
      arrange<S + 2>(second);
    });
    for_each<kSpansPerSlice>([&]<unsigned H>() IRON_ALWAYS {
      const unsigned group = (slice * kSlice + H * kSpan) / IRON_GROUP;
      scales[H] = factor(record, group, false);
      if constexpr (IRON_OFFSETS)
        offsets[H] = factor(record, group, true);
      if constexpr (IRON_ZEROS)
        zeros[H] = convert<int32>(record.zeros(group).lanes_);
    });
  }

  // Eight sums are under way at once, which hides how long each instruction takes.
  static constexpr unsigned kRowsAtOnce = at_most(IRON_ROWS, 8 / kBlocks);

  AIE_INLINE void add_to(uint8_t *sums, const uint8_t *x, const ActivationSums *x_sums) const {
    const auto each = [](auto body) IRON_ALWAYS {
      for_each<kRowsAtOnce * kBlocks>([&]<unsigned I>() IRON_ALWAYS { body(I / kBlocks, I % kBlocks); });
    };
    const auto block = [](const auto &lanes, unsigned b) IRON_ALWAYS { return part<kDotLanes>(lanes, b); };
    for_each<kSpansPerSlice>([&]<unsigned H>() IRON_ALWAYS {
      const unsigned span = slice * kSpansPerSlice + H;
      ByteSums<Byte> products[kRowsAtOnce][kBlocks];
      if constexpr (kZero)
        each([&](unsigned row, unsigned b) IRON_ALWAYS { products[row][b].set(x_sums[row].starts[span]); });
      for_each<IRON_ROWS == 1 ? 0 : kSpanQuads>([&]<unsigned Q>() IRON_ALWAYS {
        each([&](unsigned row, unsigned b) IRON_ALWAYS {
          const int32 *quads = reinterpret_cast<const int32 *>(x + row * kQuantizedBytes + slice * kSlice);
          products[row][b].add(quads[H * kSpanQuads + Q], codes[b][H * kSpanQuads + Q], (1 << IRON_BITS) - 1);
        });
      });
      each([&](unsigned row, unsigned b) IRON_ALWAYS {
        const float *x_scales =
            reinterpret_cast<const float *>(x + row * kQuantizedBytes + kActivationScalesAt);
        uint8_t *own = sums + row * kRowSumsBytes + b * kRegisterBytes;
        DotInts centred = products[row][b].get();
        if constexpr (IRON_ROWS == 1)
          centred += of_one_row<H>(x + slice * kSlice, b);
        if constexpr (IRON_ZEROS)
          centred -= block(zeros[H], b) * x_sums[row].sums[span];
        DotFloats total = read<float, kDotLanes>(own);
        total = multiply_add(total, convert<float>(centred), block(scales[H], b) * x_scales[slice]);
        if constexpr (IRON_OFFSETS)
          total = multiply_add(total, block(offsets[H], b), DotFloats(x_sums[row].scaled[span]));
        write(own, total);
      });
    });
  }
};

} // namespace
} // namespace iron::twins
