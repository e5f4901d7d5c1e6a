// bf16 activations times quantized weights, over IRON_DEPTH values of K, into f32 sums.
//
// A record is a run of groups of IRON_GROUP values of K. A group holds IRON_LIMBS vectors of scale limbs,
// with IRON_ZEROS the zero points (each twice), and then the codes as [k / 2][channel][k % 2].
// int4 has two such rows in one, the first in the low nibbles.
#include <iron/matmul.h>
#include <iron/weights.h>

using namespace iron;

namespace {

constexpr unsigned kCodesAt = 64 * (IRON_LIMBS + IRON_ZEROS);
constexpr unsigned kHalfBytes = vector_bytes(IRON_CODES);

// Four values of K, as [pair of K][half of the channels]. A vector has the two values of each channel side by
// side.
struct Quad {
  Bf16 pairs[2][2];
};

class Group {
  const uint8_t *codes;
  aie::vector<int8_t, 64> zeros;

public:
  static constexpr unsigned kBytes = kCodesAt + IRON_GROUP * kHalfBytes;

  IRON_INLINE explicit Group(const uint8_t *w)
      : codes(w + kCodesAt),
        zeros(IRON_ZEROS ? load<int8_t, 64>(w + 64 * IRON_LIMBS) : aie::zeros<int8_t, 64>()) {}

  IRON_INLINE Quad next() {
    const uint8_t *from = codes;
    codes += 4 * kHalfBytes;
    if constexpr (IRON_CODES == kInt4) {
      const auto bytes = load<uint8_t, 64>(from).cast_to<uint4>().unpack().cast_to<int8_t>();
      const auto [low, high] = aie::interleave_unzip(bytes.extract<64>(0), bytes.extract<64>(1), 1);
      const auto first = aie::to_float<bfloat16>(aie::sub(low, zeros)),
                 second = aie::to_float<bfloat16>(aie::sub(high, zeros));
      return {first.extract<kLanes>(0), first.extract<kLanes>(1), second.extract<kLanes>(0),
              second.extract<kLanes>(1)};
    } else {
      const auto half = [&](unsigned i) IRON_ALWAYS {
        return unscaled<IRON_CODES, IRON_ZEROS>(from + i * kHalfBytes, zeros.extract<kLanes>(i % 2));
      };
      return {half(0), half(1), half(2), half(3)};
    }
  }
};

} // namespace

#if IRON_GEMM

// Dequantizes a record into 8x8 tiles [k][channel], ordered [k / 8][channel / 8].
extern "C" void weight_only_expand(Input w, Output tiles) {
  const Modes modes;
  IRON_NO_UNROLL
  for (unsigned first = 0; first < IRON_DEPTH; first += IRON_GROUP, w += Group::kBytes) {
    const Limbs<IRON_LIMBS> scale = load_limbs<IRON_LIMBS>(w);
    Group group(w);
    IRON_NO_UNROLL
    for (unsigned k = first; k < first + IRON_GROUP; k += 4) {
      const Quad quad = group.next();
      Bf16 zipped[2][2];
      IRON_UNROLL
      for (unsigned pair = 0; pair < 2; ++pair) {
        const auto [even, odd] = aie::interleave_unzip(quad.pairs[pair][0], quad.pairs[pair][1], 1);
        const auto [low, high] = aie::interleave_zip(scaled(even, scale), scaled(odd, scale), 8);
        zipped[pair][0] = low, zipped[pair][1] = high;
      }
      uint8_t *to = tiles + k / 8 * 512 + k % 8 * 16;
      IRON_UNROLL
      for (unsigned half = 0; half < 2; ++half) {
        const auto [left, right] = aie::interleave_zip(zipped[0][half], zipped[1][half], 16);
        store(to + 256 * half, left);
        store(to + 256 * half + 128, right);
      }
    }
  }
}

extern "C" void weight_only_gemm(Input x, Input tiles, Output sums, Input side, int32_t block) {
  using Mmul = aie::mmul<4, 8, 8, bfloat16, bfloat16>;
  sums += block * kBlockSumsBytes;
  for (unsigned band = live_bands(side, block); band > 0; --band, sums += kBandSumsBytes) {
    Mmul c[kTilesPerBand][2];
    IRON_UNROLL
    for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
      c[i / 2][i % 2] = Mmul(load<float>(sums + 128 * i));
    const uint8_t *w = tiles;
    IRON_NO_UNROLL
    for (unsigned k = 0; k < IRON_DEPTH; k += 8, x += 128) {
      const Bf16 upper = load<bfloat16>(x), lower = load<bfloat16>(x + 64);
      IRON_UNROLL
      for (unsigned j = 0; j < kTilesPerBand; ++j, w += 128) {
        const auto b = load<bfloat16, 64>(w);
        c[j][0].mac(upper, b);
        c[j][1].mac(lower, b);
      }
    }
    IRON_UNROLL
    for (unsigned i = 0; i < 2 * kTilesPerBand; ++i)
      store(sums + 128 * i, c[i / 2][i % 2].to_vector<float>());
  }
}

#else

// Channels lie across the lanes, so no sum is horizontal, and the scale is applied once a group.
extern "C" void weight_only_gemv(Input x, Input w, Output sums) {
  const Modes modes;
  const int32_t *pairs = reinterpret_cast<const int32_t *>(x);
  Sum total(load<float>(sums));
  IRON_NO_UNROLL
  for (unsigned first = 0; first < IRON_DEPTH; first += IRON_GROUP, w += Group::kBytes) {
    Group group(w);
    Sum low = aie::zeros<accfloat, kLanes>(), high = low;
    IRON_NO_UNROLL
    for (unsigned k = 0; k < IRON_GROUP; k += 4) {
      const Quad quad = group.next();
      IRON_UNROLL
      for (const auto &weights : quad.pairs) {
        const Bf16 pair = aie::broadcast<int32_t, kLanes / 2>(*pairs++).cast_to<bfloat16>();
        low = aie::mac(low, weights[0], pair);
        high = aie::mac(high, weights[1], pair);
      }
    }
    const auto [even, odd] = aie::interleave_unzip(low.to_vector<float>(), high.to_vector<float>(), 1);
    total = aie::add(total, product<1>(split<2>(aie::add(Sum(even), Sum(odd))), load_limbs<IRON_LIMBS>(w)));
  }
  store(sums, total.to_vector<float>());
}

#endif
