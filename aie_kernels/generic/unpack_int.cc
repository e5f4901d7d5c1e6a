// Packed 4- or 8-bit fields to bytes, lowest field first.
#include <iron/kernel.h>

using namespace iron;

extern "C" void unpack_int(Input packed, Output out) {
  IRON_PIPELINE (i, IRON_TILE / 64) {
#if IRON_BITS == 8
    store(out, load<uint8_t, 64>(packed));
#elif IRON_SIGNED
    store(out, load<uint8_t>(packed).cast_to<int4>().unpack());
#else
    store(out, load<uint8_t>(packed).cast_to<uint4>().unpack());
#endif
    packed += 8 * IRON_BITS, out += 64;
  }
}
