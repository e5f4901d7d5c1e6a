// bf16, f16 or f32 to MX blocks.
#include <iron/mx.h>

using namespace iron;

extern "C" void quantize_mx(Input x, Output codes, Output scales) {
  const Modes modes;
  IRON_NO_UNROLL
  for (unsigned block = 0; block < IRON_TILE / kLanes; block += kLanes)
    MxQuantizer<IRON_INPUT, IRON_ELEMENT, IRON_RULE>::run(
        x + block * vector_bytes(IRON_INPUT), codes + block * vector_bytes(IRON_ELEMENT), scales + block);
}
