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

// Adds neighbouring lanes, of a and then of b.
AIE_INLINE DotInts pair_sums(DotInts a, DotInts b) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  const auto sums =
      opaque(reinterpret<int64_t>(__builtin_ia32_phaddd256(a, b))); // They stay in their halves.
  return reinterpret<int32>(__builtin_shufflevector(sums, sums, 0, 2, 1, 3));
#else
  return even(a, b) + odd(a, b);
#endif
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
  static constexpr unsigned kSliceShare = kBlockBytes / kBlockSlices; // bytes of codes and of their factors

  const Record &record;
  const unsigned slice;
  DotInts codes[kBlocks][kQuads];
  Floats scales[kSpansPerSlice], offsets[kSpansPerSlice];
  lanes<int32, kLanes> zeros[kSpansPerSlice];

  // DRAM is up to a third faster if it is asked for each line in order, and at an even pace. Codes are not
  // read in order, so each of the turns that take them asks for its share of what lies ahead.
  template <unsigned B, unsigned Eighth> AIE_INLINE static void prefetch_share(const uint8_t *ahead) {
    constexpr unsigned kLines = (kSliceShare + 63) / 64, kTurns = 4 * kBlocks;
    constexpr unsigned kTurn = 4 * B + Eighth % 2 * 2 + Eighth / 2;
    constexpr unsigned kFirst = kTurn * kLines / kTurns, kEnd = (kTurn + 1) * kLines / kTurns;
    prefetch_ahead<64 * (kEnd - kFirst)>(ahead + 64 * kFirst);
  }
  AIE_INLINE const uint8_t *own_share() const { return record.codes(0) + slice * kSliceShare; }

  AIE_INLINE CodePair read_pair(unsigned pair) const {
    return load_pair<IRON_BITS, false>(record.codes(slice), pair);
  }

  // Calls take<Eighth>(first, second) with each 8 values of K, for the two halves of block B's channels.
  template <unsigned B, class Take> AIE_INLINE void unpack(Take take) const {
    constexpr unsigned kTiles = kDotLanes / 8; // A tile has 8 values of K for each of 8 channels.
    for_each<2>([&]<unsigned S>() IRON_ALWAYS {
      const unsigned pair = kTilesPerBand * S + kTiles * B;
      const CodePair a = read_pair(pair);
      const CodePair b = kTiles == 1 ? a : read_pair(pair + 1);
      const auto half = [](const Codes &tile, unsigned i) IRON_ALWAYS {
        return part<kDotLanes>(reinterpret<int32>(tile.lanes_ ^ uint8(kAdded)), i);
      };
      take.template operator()<S>(half(a.first, 0), half(b.first, 2 - kTiles));
      take.template operator()<S + 2>(half(a.second, 0), half(b.second, 2 - kTiles));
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

  // Scales the products of one row, one span and one block, and adds them to the row's sums.
  template <unsigned H>
  AIE_INLINE void add_scaled(DotInts centred, unsigned b, uint8_t *sums, const uint8_t *x,
                             const ActivationSums &x_sums) const {
    const auto block = [=](const auto &lanes) IRON_ALWAYS { return part<kDotLanes>(lanes, b); };
    const unsigned span = slice * kSpansPerSlice + H;
    const float x_scale = reinterpret_cast<const float *>(x + kActivationScalesAt)[slice];
    if constexpr (IRON_ZEROS)
      centred -= block(zeros[H]) * x_sums.sums[span];
    DotFloats total = read<float, kDotLanes>(sums + b * kRegisterBytes);
    total = multiply_add(total, convert<float>(centred), block(scales[H]) * x_scale);
    if constexpr (IRON_OFFSETS)
      total = multiply_add(total, block(offsets[H]), DotFloats(x_sums.scaled[span]));
    write(sums + b * kRegisterBytes, total);
  }

  // It unpacks as it goes, so that the codes stay in registers.
  AIE_INLINE void add_one_row(uint8_t *sums, const uint8_t *x, const ActivationSums &x_sums) const {
    const uint8_t *ahead = own_share();
    for_each<kBlocks>([&]<unsigned B>() IRON_ALWAYS {
      ByteSums<Byte> halves[kSpansPerSlice][2];
      unpack<B>([&]<unsigned Eighth>(DotInts first, DotInts second) IRON_ALWAYS {
        const lanes<int64_t, kDotLanes / 2> eight =
            reinterpret_cast<const int64_t *>(x + slice * kSlice)[Eighth];
        ByteSums<Byte> *own = halves[2 * Eighth / kSpanQuads];
        own[0].add_symmetric(reinterpret<int32>(eight), first, (1 << IRON_BITS) - 1);
        own[1].add_symmetric(reinterpret<int32>(eight), second, (1 << IRON_BITS) - 1);
        prefetch_share<B, Eighth>(own[1].after(ahead));
      });
      for_each<kSpansPerSlice>([&]<unsigned H>() IRON_ALWAYS {
        const DotInts products = pair_sums(halves[H][0].get(), halves[H][1].get());
        add_scaled<H>(products + (kZero ? x_sums.starts[slice * kSpansPerSlice + H] : 0), B, sums, x, x_sums);
      });
    });
  }

public:
  AIE_INLINE SliceProduct(const Record &record, unsigned slice) : record(record), slice(slice) {
    for_each<IRON_ROWS == 1 ? 0 : kBlocks>([&]<unsigned B>() IRON_ALWAYS {
      unpack<B>([&]<unsigned Eighth>(DotInts first, DotInts second) IRON_ALWAYS {
        codes[B][2 * Eighth] = opaque(even(first, second));
        codes[B][2 * Eighth + 1] = opaque(odd(first, second));
        prefetch_share<B, Eighth>(own_share());
      });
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
    if constexpr (IRON_ROWS == 1)
      return add_one_row(sums, x, *x_sums);
    const auto each = [](auto body) IRON_ALWAYS {
      for_each<kRowsAtOnce * kBlocks>([&]<unsigned I>() IRON_ALWAYS { body(I / kBlocks, I % kBlocks); });
    };
    for_each<kSpansPerSlice>([&]<unsigned H>() IRON_ALWAYS {
      const unsigned span = slice * kSpansPerSlice + H;
      ByteSums<Byte> products[kRowsAtOnce][kBlocks];
      if constexpr (kZero)
        each([&](unsigned row, unsigned b) IRON_ALWAYS { products[row][b].set(x_sums[row].starts[span]); });
      for_each<kSpanQuads>([&]<unsigned Q>() IRON_ALWAYS {
        each([&](unsigned row, unsigned b) IRON_ALWAYS {
          const int32 *quads = reinterpret_cast<const int32 *>(x + row * kQuantizedBytes + slice * kSlice);
          products[row][b].add(quads[H * kSpanQuads + Q], codes[b][H * kSpanQuads + Q], (1 << IRON_BITS) - 1);
        });
      });
      each([&](unsigned row, unsigned b) IRON_ALWAYS {
        add_scaled<H>(products[row][b].get(), b, sums + row * kRowSumsBytes, x + row * kQuantizedBytes,
                      x_sums[row]);
      });
    });
  }
};

} // namespace
} // namespace iron::twins
