// bfp16 to bf16. AIE2 has no such format, so there, and in the plain version, two products do the same.
#include <iron/bfp.h>

using namespace iron;

#if __AIE_ARCH__ == 21 && !defined(IRON_PLAIN)

extern "C" void dequant_bfp_bf16(Input blocks, Output y) {
  const Modes modes;
  BfpReader in(as_bfp(blocks));
  IRON_PIPELINE (tile, IRON_TILE / 64)
    store(y + 128 * tile, aie::accum<accfloat, 64>(in.pop()).to_vector<bfloat16>());
}

#else

extern "C" void dequant_bfp_bf16(Input blocks, Output y) {
  const Modes modes;
  IRON_NO_UNROLL
  for (unsigned i = 0; i < IRON_TILE / kLanes; ++i, y += 64) {
    alignas(64) uint8_t mantissas[kLanes], exponents[kLanes];
    IRON_NO_UNROLL
    for (unsigned first = 0; first < kLanes; first += kBfpValues, blocks += kBfpBytes) {
      IRON_UNROLL
      for (unsigned lane = 0; lane < kBfpValues; ++lane) // No vector load has a block's 9 bytes.
        exponents[first + lane] = blocks[0], mantissas[first + lane] = blocks[1 + lane];
    }
    // 2^(E - 133) may be beyond bf16, so it is applied in two halves.
    const Bits sum = aie::add(load<uint8_t>(exponents).unpack().cast_to<int16_t>(), i16(2 * 127 - 133));
    const Bits half = aie::downshift(sum, 1);
    const Bf16 partly =
        narrow(aie::mul(aie::to_float<bfloat16>(load<int8_t>(mantissas)), as_bf16(aie::upshift(half, 7))));
    store(y, narrow(aie::mul(partly, as_bf16(aie::upshift(aie::sub(sum, half), 7)))));
  }
}

#endif
