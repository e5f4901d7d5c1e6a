// Rows of bf16 times their routing weight, to bf16 and to MXFP8 by the amax rule.
// `side` holds the lane numbers 0 to 31 as int16, an f32 weight for each block of 32, and an int16 count of
// each block's real values. `record` gets the codes, and then the scales.
#include <iron/factor.h>
#include <iron/mx.h>

using namespace iron;

extern "C" void combine_backward_mx(Input x, Input side, Output out, Output record) {
  const Modes modes;
  constexpr unsigned kBlocks = IRON_TILE / kLanes;
  const Bits lane = load<int16_t>(side);
  const uint8_t *weights = side + 64;
  const int16_t *counts = reinterpret_cast<const int16_t *>(weights + 4 * kBlocks);
  IRON_NO_UNROLL
  for (unsigned first = 0; first < kBlocks; first += kLanes) {
    const FactorTable<3> table(factor<kF32>(weights + 4 * first));
    IRON_NO_UNROLL
    for (unsigned block = 0; block < kLanes; ++block, x += 64) {
      const Factor<1> value = factor<kBf16>(x);
      const Factor<3> weight = table[block];
      const Bf16 mantissa = narrow(product(value.mantissa, weight.mantissa));
      // The sign stays in integer lanes, since the float unit would lose a zero's, which its code keeps.
      const Bf16 size = times_powers(mantissa, aie::bit_and(kMagnitude, value.power),
                                     aie::bit_and(kMagnitude, weight.power));
      const Bits result = with_sign(as_bits(size), aie::add(value.power, aie::bit_and(kSign, weight.power)));
      // Padding is +0 whatever the weight: negative, infinite or NaN.
      const auto padding = aie::ge(lane, aie::broadcast<int16_t, kLanes>(*counts++));
      store(out + 64 * (first + block), aie::select(result, i16(0), padding));
    }
    MxQuantizer<kBf16, kE4m3, kAmax>::run(out + 64 * first, record + kLanes * first,
                                          record + IRON_TILE + first);
  }
}
