// int8 activations times grouped int4 or int8 weights, over IRON_DEPTH values of K, into f32 sums.
// Weights with one scale a channel need none of this, and use gemm_i8.cc.
//
// A record is a run of groups of IRON_GROUP values of K. A group holds two vectors of scale limbs, with
// IRON_ZEROS the zero points (each eight of them twice), and then the tiles.
#include <iron/int8_matmul.h>
#include <iron/limbs.h>

using namespace iron;

namespace {

constexpr unsigned kZerosAt = 128, kTilesAt = kZerosAt + 64 * IRON_ZEROS;
constexpr unsigned kGroupBytes = kTilesAt + IRON_GROUP * vector_bytes(IRON_CODES);
// An int8 code minus its zero point does not fit a byte, so the zero points get a product of their own.
constexpr bool kSeparateZeros = IRON_ZEROS && IRON_CODES == kInt8;

// The zero points as tiles: [channel][k] to take off int4 codes, or [k][channel] to multiply with.
struct Zeros {
  Int8Tile tiles[kTilesPerBand];

  IRON_INLINE explicit Zeros(const uint8_t *group) {
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j) {
      tiles[j] = IRON_ZEROS ? load<int8_t, 16>(group + kZerosAt + 16 * j).grow_replicate<64>()
                            : aie::zeros<int8_t, 64>();
      if constexpr (IRON_CODES == kInt4)
        tiles[j] = aie::transpose(tiles[j], 8, 8);
    }
  }

  IRON_INLINE Int8Tile operator()(unsigned j) const { return tiles[j]; }
  IRON_INLINE Int8Tile operator()(unsigned, unsigned j) const { return tiles[j]; }
};

// A group's products stay below 2^22, so adding them to the bits of 1.5 * 2^23 makes them floats.
IRON_INLINE Sum add_scaled(const Sum &total, const IntSum &products, const Limbs<2> &scale) {
  const Sum magic(constant<power_of_two(23) | 0x40>());
  const Sum value = aie::sub(aie::add(products, magic.cast_to<acc32>()).cast_to<accfloat>(), magic);
  return add_product<1>(total, split<2>(value), scale);
}

} // namespace

#if IRON_GEMM

namespace {

constexpr unsigned kExpandedBytes = kTilesAt + IRON_GROUP * kLanes;

template <class Tile>
IRON_INLINE void band_products(Int8Band (&c)[kTilesPerBand], const uint8_t *x, Tile tile) {
  IRON_UNROLL
  for (Int8Band &sum : c)
    sum = Int8Band(aie::zeros<acc32, 64>());
  multiply_band<IRON_GROUP>(c, x, tile);
}

IRON_INLINE void add_group(const uint8_t *x, const uint8_t *group, uint8_t *sums) {
  Int8Band codes[kTilesPerBand], zeros[kTilesPerBand];
  band_products(codes, x, [=](unsigned step, unsigned j) IRON_ALWAYS {
    return load<int8_t, 64>(group + kTilesAt + 64 * (kTilesPerBand * step + j));
  });
  if constexpr (kSeparateZeros)
    band_products(zeros, x, Zeros(group));
  IRON_UNROLL
  for (unsigned j = 0; j < kTilesPerBand; ++j) {
    const Limbs<2> scale{load<bfloat16, 8>(group + 16 * j).grow_replicate<kLanes>(),
                         load<bfloat16, 8>(group + 64 + 16 * j).grow_replicate<kLanes>()};
    const auto products =
        kSeparateZeros ? aie::sub(codes[j].to_accum(), zeros[j].to_accum()) : codes[j].to_accum();
    IRON_UNROLL
    for (unsigned half = 0; half < 2; ++half, sums += 128)
      store(sums,
            add_scaled(Sum(load<float>(sums)), products.extract<kLanes>(half), scale).to_vector<float>());
  }
}

} // namespace

extern "C" void grouped_int8_expand(Input w, Output tiles) {
  IRON_NO_UNROLL
  for (unsigned k = 0; k < IRON_DEPTH; k += IRON_GROUP, w += kGroupBytes, tiles += kExpandedBytes) {
    // Zero points that are copied whole and then read in pieces become a <4 x i128>, which Peano cannot take.
    copy<kSeparateZeros ? kTilesAt : kZerosAt>(tiles, w);
    expand_tiles<IRON_CODES, IRON_GROUP>(w + kTilesAt, tiles + kTilesAt, Zeros(w));
  }
}

extern "C" void grouped_int8_gemm(Input x, Input tiles, Output sums, Input side, int32_t block) {
  const Modes modes;
  sums += block * kBlockSumsBytes;
  for (unsigned band = live_bands(side, block); band > 0; --band, sums += kBandSumsBytes) {
    IRON_NO_UNROLL
    for (unsigned group = 0; group < IRON_DEPTH / IRON_GROUP; ++group, x += kBandRows * IRON_GROUP)
      add_group(x, tiles + group * kExpandedBytes, sums);
  }
}

#else

extern "C" void grouped_int8_gemv(Input x, Input w, Output sums) {
  const Modes modes;
  Sum total(load<float>(sums));
  IRON_NO_UNROLL
  for (unsigned k = 0; k < IRON_DEPTH; k += IRON_GROUP, x += IRON_GROUP, w += kGroupBytes) {
    const Zeros zeros(w);
    IntSum products = multiply_row<IRON_GROUP>(x, [&](unsigned step, unsigned j) IRON_ALWAYS {
      return weight_tile<IRON_CODES>(w + kTilesAt + 2 * vector_bytes(IRON_CODES) * (kTilesPerBand * step + j),
                                     zeros(j));
    });
    if constexpr (kSeparateZeros)
      products = aie::sub(products, multiply_row<IRON_GROUP>(x, zeros));
    total = add_scaled(total, products, load_limbs<2>(w));
  }
  store(sums, total.to_vector<float>());
}

#endif
