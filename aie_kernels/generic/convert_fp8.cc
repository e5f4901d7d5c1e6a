// One float format to another, times a factor of five 16-bit words.
#include <iron/convert.h>

using namespace iron;

extern "C" void convert_fp8(Input x, Input factor, Output out) {
  const Modes modes;
  constexpr unsigned kVectors = IRON_TILE / kLanes;
  convert<IRON_INPUT, IRON_OUTPUT, kVectors>(x, reinterpret_cast<const int16_t *>(factor), out, kVectors);
}
