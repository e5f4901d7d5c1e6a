// MX blocks to bf16.
#include <iron/weights.h>

using namespace iron;

extern "C" void dequant_mx_bf16(Input codes, Input scales, Output out) {
  const Modes modes;
  IRON_NO_UNROLL
  for (unsigned block = 0; block < IRON_TILE / kLanes; block += kLanes)
    dequantize_blocks<IRON_ELEMENT>(codes + block * vector_bytes(IRON_ELEMENT), scales + block,
                                    out + block * 64);
}
