// A band of bfp16 activations times one record, which bfp_expand.cc has turned to bfp16 too, from any format.
// Only AIE2P has these products. They need no scaling afterwards, so a tile takes one instruction.
#include <iron/bfp.h>
#include <iron/matmul.h>

using namespace iron;

using BfpBand = aie::mmul<kBandRows, 8, 8, bfp16ebs8, bfp16ebs8>;
using WideSum = aie::accum<accfloat, 64>;

extern "C" void bfp_gemm(Input x, Input work_bytes, Output sums, Output state_bytes) {
  State &state = State::at(state_bytes);
  if (const unsigned slices = state.slices()) { // else the record holds only the bias
    sums += state.part * kBandSumsBytes;
    const auto tile = [=](unsigned j)
                          IRON_ALWAYS { return BfpBand(WideSum(load<float, 64>(sums + 256 * j))); };
    BfpBand c[] = {tile(0), tile(1), tile(2), tile(3)};
    BfpReader rows(as_bfp(x)), weights(as_bfp(work_bytes));
    for_any_turns(2 * slices, [&](unsigned) IRON_ALWAYS {
      const BfpTile lower = rows.pop(), upper = rows.pop();
      IRON_UNROLL
      for (BfpBand &each : c) {
        const BfpTile first = weights.pop(), second = weights.pop();
        each.mac(lower, aie::op_transpose(first));
        each.mac(upper, aie::op_transpose(second));
      }
    });
    IRON_UNROLL
    for (unsigned j = 0; j < kTilesPerBand; ++j)
      store(sums + 256 * j, c[j].to_accum().to_vector<float>());
  }
  state.next_part();
}
