// Rows of bf16 times their routing weight, to bf16 and to MXFP8 by the amax rule.
// `side` holds an f32 weight for each block of 32, and then an int16 count of each block's real values.
// The scales of 32 tiles are kept until they fill an object of the codes' fifo.
#include <iron/factor.h>
#include <iron/mx.h>

using namespace iron;

struct Command {
  int16_t lane_numbers[kLanes];
  uint32_t loops[3], tiles_done;
};

extern "C" void combine_backward_mx_scales(Input scales, Output object) { copy<IRON_TILE>(object, scales); }

extern "C" void combine_backward_mx(Input x, Input side, Output command, Output out, Output codes,
                                    Output scales) {
  const Modes modes;
  constexpr unsigned kBlocks = IRON_TILE / kLanes;
  scales += reinterpret_cast<Command *>(command)->tiles_done++ % kLanes * kBlocks;
  const Bits lane = load<int16_t>(command);
  const int16_t *counts = reinterpret_cast<const int16_t *>(side + 4 * kBlocks);
  IRON_NO_UNROLL
  for (unsigned first = 0; first < kBlocks; first += kLanes) {
    const FactorTable<3> table(factor<kF32>(side + 4 * first));
    IRON_PIPELINE (block, kLanes) {
      const Factor<1> value = factor<kBf16>(x + 64 * (first + block));
      const Factor<3> weight = table[block];
      const Bf16 mantissa = narrow(product(value.mantissa, weight.mantissa));
      // The sign stays in integer lanes, since the float unit would lose a zero's, which its code keeps.
      const Bits a = aie::bit_and(kMagnitude, value.power), b = aie::bit_and(kMagnitude, weight.power);
      const Bf16 size = times_power(times_power(mantissa, aie::min(a, b)), aie::max(a, b)); // as times_powers
      const Bits result = with_sign(as_bits(size), aie::add(value.power, aie::bit_and(kSign, weight.power)));
      // Padding is +0 whatever the weight: negative, infinite or NaN.
      const auto padding = aie::ge(lane, aie::broadcast<int16_t, kLanes>(*counts++));
      store(out + 64 * (first + block), aie::select(result, i16(0), padding));
    }
    MxQuantizer<kBf16, kE4m3, kAmax>::run(out + 64 * first, codes + kLanes * first, scales + first);
  }
}
