// int8 times int8 over IRON_DEPTH values of K, into exact int32 sums.
#include <iron/int8_matmul.h>

using namespace iron;

#if IRON_GEMM

extern "C" void int8_expand(Input w, Output tiles) {
  expand_tiles<kInt8, IRON_DEPTH>(w, tiles, [](unsigned) { return Int8Tile(); });
}

extern "C" void int8_gemm(Input x, Input tiles, Output sums, Input side, int32_t block) {
  accumulate_block<IRON_DEPTH>(x, tiles, sums, side, block);
}

#else

extern "C" void int8_gemv(Input x, Input w, Output sums) {
  const IntSum products = multiply_row<IRON_DEPTH>(x, [=](unsigned step, unsigned j) IRON_ALWAYS {
    return weight_tile<kInt8>(w + 64 * (kTilesPerBand * step + j), Int8Tile());
  });
  store(sums, aie::add(IntSum(load<int32_t>(sums)), products).to_vector<int32_t>());
}

#endif
