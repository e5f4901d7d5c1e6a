// MX quantization, 32 blocks at a time so that their scales fill one vector.
#pragma once

#include "encode.h"
#include "maxima.h"

namespace iron {

enum ScaleRule { kFloor, kRceil, kCeil, kEven, kAmax };

template <Format In, Format Element, ScaleRule Rule> class MxQuantizer {
  static constexpr Minifloat kFormat = minifloat(Element);
  static constexpr bool kKeepsNan = Rule == kAmax && kFormat.nan != kAbsent;

  // Added to the largest magnitude, this carries into the exponent just when the rule rounds up.
  static constexpr int kCarry = Rule == kCeil    ? 0x7f
                                : Rule == kRceil ? (Element == kE2m1 ? 0x3f : 0x1f)
                                : Rule == kEven  ? 0x40 >> kFormat.mantissa_bits
                                                 : 0;

  // Each block's largest magnitude, as a sticky bf16 pattern. f16 codes are compared as they are, and decoded
  // last.
  template <bool SkipNan> IRON_INLINE static Bits maxima(const uint8_t *x) {
    const auto key = [](const uint8_t *from) IRON_ALWAYS {
      const Bits value =
          In == kF16 ? aie::bit_and(kMagnitude, load<int16_t>(from)) : sticky<In>(decode<In>(from));
      return SkipNan ? aie::select(value, i16(0), aie::lt(i16(In == kF16 ? 0x7c00 : kInfinity), value))
                     : value;
    };
    const Bits peak = block_maxima<vector_bytes(In)>(x, key);
    return In == kF16 ? sticky<In>(decode_f16(peak)) : peak;
  }

  // `Careful` also handles subnormals, infinities and NaNs.
  template <bool Careful>
  IRON_INLINE static void encode_blocks(const uint8_t *x, const Bits &peak, uint8_t *codes, uint8_t *scales) {
    const Bits rounded = aie::bit_and(kInfinity, aie::add(aie::min(peak, kInfinity), i16(kCarry)));
    const Bits lowered = aie::sub(rounded, i16(Rule == kAmax ? 0 : kFormat.emax << 7));
    const Bits exponent = aie::min(aie::max(lowered, i16(0)), i16(254 << 7));
    const Bits scale = aie::select(IntSum(exponent).to_vector<int16_t>(7), i16(255), is_nan(peak));
    store(scales, scale.cast_to<uint16_t>().pack());

    Table deltas, peaks;
    deltas.set(aie::select(aie::sub(kOne, exponent), i16(0), aie::lt(peak, i16(1))));
    peaks.set(peak);
    IRON_PIPELINE (block, kLanes) {
      auto d = rescale<In, Careful>(x, deltas[block]);
      Bits code = encode<Element>(d.magnitude);
      if constexpr (Careful) {
        const Bits kind = sticky<In>(decode<In>(x));
        const auto nan = is_nan(kKeepsNan ? kind : peaks[block]);
        code = aie::select(code, i16(kFormat.largest), is_special(kind));
        code = aie::select(code, i16(kFormat.nan == kAbsent ? 0 : kFormat.nan), nan);
        if constexpr (!kKeepsNan)
          d.sign = aie::select(d.sign, i16(0), nan);
      }
      store_codes<Element>(codes, code, d.sign);
      x += vector_bytes(In), codes += vector_bytes(Element);
    }
  }

public:
  IRON_INLINE static void run(const uint8_t *x, uint8_t *codes, uint8_t *scales) {
    const Bits peak = maxima<false>(x);
    // Beside a peak of 2^-64 or more, a subnormal rounds to zero however it is read.
    const auto tiny = aie::lt(i16(0), peak) & aie::lt(peak, i16(power_of_two(-64)));
    if ((tiny | is_special(peak)).empty())
      encode_blocks<false>(x, peak, codes, scales);
    else
      encode_blocks<true>(x, kKeepsNan ? maxima<true>(x) : peak, codes, scales);
  }
};

} // namespace iron
