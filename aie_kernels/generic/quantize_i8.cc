// Rows of bf16, f16 or f32 to int8 with one scale each, in two passes over the row.
#include <iron/encode.h>
#include <iron/limbs.h>

using namespace iron;

namespace {

// The state: the largest magnitudes so far, then what the second pass multiplies by, as a power and two
// limbs.
constexpr unsigned kPeakAt = 0, kDeltaAt = 128, kLimbsAt = 192;

constexpr int32_t kExponent = 0x7f800000, kSmallestNormal = 0x00800000;

// The integer that holds one input.
template <Format F> struct Storage {
  using Word = int16_t;
};
template <> struct Storage<kF32> {
  using Word = int32_t;
};
using Word = Storage<IRON_INPUT>::Word;
constexpr Word kMagnitudeBits = (1u << (bits_of(IRON_INPUT) - 1)) - 1;

} // namespace

extern "C" void quantize_i8_begin(Output state) { clear<128>(state + kPeakAt); }

// Magnitudes compare as their bits do.
extern "C" void quantize_i8_scan(Input x, Output state) {
  auto peak = load<Word>(state + kPeakAt);
  IRON_NO_UNROLL
  for (unsigned i = 0; i < IRON_TILE; i += kLanes, x += vector_bytes(IRON_INPUT))
    peak = aie::max(peak, aie::bit_and(kMagnitudeBits, load<Word>(x)));
  store(state + kPeakAt, peak);
}

// The chip has no vector divide. These two scalar ones are library calls, once a row.
extern "C" void quantize_i8_summarize(Output state, Output summary) {
  const Modes modes;
  const Decoded peaks = decode<IRON_INPUT>(state + kPeakAt);
  const int32_t peak = aie::reduce_max(join_halves(peaks.high, peaks.low).cast_to<int32_t>());
  const bool finite = peak < kExponent;
  const int32_t exact = finite ? __builtin_bit_cast(int32_t, __builtin_bit_cast(float, peak) / 127.0f) : peak;
  const int32_t scale = exact < kSmallestNormal ? kSmallestNormal : exact;
  store(summary, aie::broadcast<int32_t, 16>(scale));

  // A scale far from one has no usable inverse, so the values are first moved by its exponent.
  const int16_t exponent = i16((scale & kExponent) >> 16);
  const bool is_far = peak != 0 && (exponent < power_of_two(-64) || exponent > power_of_two(64));
  const int16_t delta = i16(is_far ? kOne - exponent : 0);
  const float divisor = __builtin_bit_cast(float, scale + delta * 0x10000);
  const Limbs<2> inverse = split<2>(Sum(aie::broadcast<float, kLanes>(finite ? 1.0f / divisor : 0.0f)));
  store(state + kDeltaAt, aie::broadcast<int16_t, kLanes>(delta));
  store_halves(state + kLimbsAt, as_bits(inverse.limb[0]));
  store_halves(state + kLimbsAt + 64, as_bits(inverse.limb[1]));
}

extern "C" void quantize_i8_convert(Input x, Input state, Output codes) {
  const Modes modes;
  const Limbs<2> inverse = load_limbs<2>(state + kLimbsAt);
  const auto to_code = [&](const auto &value) IRON_ALWAYS {
    return round_to_units<power_of_two(23) | 0x40>(product<1>(value, inverse));
  };
  if (IRON_INPUT == kF16 || *reinterpret_cast<const int16_t *>(state + kDeltaAt) != 0) {
    const Bits delta = load<int16_t>(state + kDeltaAt);
    IRON_NO_UNROLL
    for (unsigned i = 0; i < IRON_TILE; i += kLanes, x += vector_bytes(IRON_INPUT), codes += kLanes) {
      const auto d = rescale<IRON_INPUT, true>(x, delta);
      const Bits code = to_code(split<2>(d.magnitude));
      store(codes, aie::select(code, aie::sub(i16(0), code), aie::lt(d.sign, i16(0))).pack());
    }
    return;
  }
  IRON_NO_UNROLL
  for (unsigned i = 0; i < IRON_TILE; i += kLanes, x += vector_bytes(IRON_INPUT), codes += kLanes) {
    if constexpr (IRON_INPUT == kF32)
      store(codes, to_code(split<2>(Sum(load<float>(x)))).pack());
    else
      store(codes, to_code(Limbs<1>{load<bfloat16>(x)}).pack());
  }
}
