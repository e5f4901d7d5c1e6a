// bf16 to bfp16. AIE2 has no such format, so there, and in the plain version, integer lanes do the same.
#include <iron/bfp.h>
#include <iron/decode.h>

using namespace iron;

#if __AIE_ARCH__ == 21 && !defined(IRON_PLAIN)

extern "C" void quantize_bfp(Input x, Output blocks) {
  const Modes modes;
  BfpWriter out(as_bfp(blocks));
  IRON_PIPELINE (tile, IRON_TILE / 64)
    push_bf16(out, load<int16_t, 64>(x + 128 * tile));
}

#else

namespace {

// The largest of each 8 lanes, in all of them.
IRON_INLINE Bits largest(Bits v) {
  IRON_UNROLL
  for (unsigned step = 1; step < kBfpValues; step *= 2) {
    const auto [even, odd] = aie::interleave_unzip(v, v, step);
    const Bits larger = aie::max(even, odd);
    v = aie::interleave_zip(larger, larger, step).first;
  }
  return v;
}

} // namespace

extern "C" void quantize_bfp(Input x, Output blocks) {
  const Modes modes;
  IRON_NO_UNROLL
  for (unsigned i = 0; i < IRON_TILE / kLanes; ++i, x += 64) {
    const Bits bits = within_bfp(load<int16_t>(x)), own = aie::bit_and(kMagnitude, bits);
    const Bits magnitude = aie::select(own, i16(0), aie::lt(own, i16(0x80))); // Subnormals flush.
    // A positive value whose mantissa is all ones rounds to 128, and so needs the next exponent.
    const Bits reach = aie::select(aie::add(magnitude, i16(1)), magnitude, aie::lt(bits, i16(0)));
    const Bits exponent = aie::bit_and(kInfinity, largest(reach));
    const Bits shifted = aie::max(aie::add(aie::sub(magnitude, exponent), i16(133 << 7)), i16(0));
    const Bits steps = aie::select(shifted, i16(0), aie::lt(magnitude, i16(1)));
    const Sum rounded = aie::add(Sum(as_bf16(with_sign(steps, bits))), constant<power_of_two(23) | 0x40>());
    alignas(64) uint8_t mantissas[kLanes], exponents[kLanes];
    store(mantissas, aie::filter_even(rounded.to_vector<float>().cast_to<int16_t>(), 1).pack());
    store(exponents, aie::downshift(exponent.cast_to<uint16_t>(), 7).pack());
    IRON_NO_UNROLL
    for (unsigned first = 0; first < kLanes; first += kBfpValues) { // No vector store has a block's 9 bytes.
      *blocks++ = exponents[first];
      IRON_UNROLL
      for (unsigned lane = 0; lane < kBfpValues; ++lane)
        *blocks++ = mantissas[first + lane];
    }
  }
}

#endif
