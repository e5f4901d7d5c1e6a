// Decoding quantized weights for bf16 activations. A slice of weights is 16 vectors [channel][k % 2], one for
// each pair of K. IRON_CODES is the format of float codes, and kInt8 for integers of any width.
#pragma once

#include "pairs.h"
#include "record.h"

namespace iron {
namespace {

constexpr unsigned kSpansPerSlice = IRON_GROUP < kSlice ? kSlice / IRON_GROUP : 1;
constexpr unsigned kSlicesPerGroup = IRON_GROUP > kSlice ? IRON_GROUP / kSlice : 1;

// Weights before their scales.
struct LevelPair {
  WeightPairs first, second;
};

// Decodes e2m1 codes whose signs are extended. A core runs out of adds and compares first, so those take 64
// bytes at a time, and the multiplier puts the fields of each bf16 in their places.
IRON_INLINE WeightPairs e2m1_levels(const aie::vector<int8_t, 64> &codes) {
  const auto sizes = aie::bit_and(int8_t(7), codes), signs = aie::bit_and(int8_t(-128), codes);
  // This is the exponent, less 125, and the first bit of the mantissa. It makes the subnormal code normal.
  const auto fields = aie::add(sizes, aie::min(sizes, int8_t(2)));
  const auto is_nonzero = aie::min(sizes, int8_t(1));
  const auto half = [&](unsigned i) IRON_ALWAYS {
    auto bits = aie::mul(fields.extract<kLanes>(i).unpack(), i16(64));
    bits = aie::mac(bits, is_nonzero.extract<kLanes>(i).unpack(), i16(125 << 7));
    bits = aie::mac(bits, signs.extract<kLanes>(i).unpack(), i16(256));
    return as_bf16(bits.to_vector<int16_t>());
  };
  return {half(0), half(1)};
}

class Decoder {
  aie::vector<int8_t, 64> zeros;

  IRON_INLINE WeightPairs levels(const aie::vector<int8_t, 64> &codes) const {
    if constexpr (IRON_CODES == kE2m1) {
      return e2m1_levels(codes);
    } else if constexpr (IRON_CODES != kInt8) {
      const auto half = [&](unsigned i) IRON_ALWAYS {
        const Decoded d = decode_codes<IRON_CODES>(codes.extract<kLanes>(i).unpack());
        return as_bf16(with_sign(d.high, d.sign));
      };
      return {half(0), half(1)};
    } else if constexpr (IRON_BITS == 8 && IRON_ZEROS) {
      const auto half = [&](unsigned i) IRON_ALWAYS {
        return aie::to_float<bfloat16>(
            aie::sub(codes.extract<kLanes>(i).unpack(), zeros.extract<kLanes>(i).unpack()));
      };
      return {half(0), half(1)};
    } else {
      const auto values = aie::to_float<bfloat16>(IRON_BITS == 8 ? codes : aie::sub(codes, zeros));
      return {values.extract<kLanes>(0), values.extract<kLanes>(1)};
    }
  }

public:
  IRON_INLINE Decoder(const Record &record, unsigned group) : zeros(aie::broadcast<int8_t, 64>(kMidpoint)) {
    if constexpr (IRON_ZEROS) {
      const auto points = record.zeros(group);
      const auto [left, right] = aie::interleave_zip(points, points, 1);
      zeros = aie::concat(left, right);
    }
  }

  // Pairs `pair` and `8 + pair` of a slice.
  IRON_INLINE LevelPair operator()(const uint8_t *codes, unsigned pair) const {
    if constexpr (IRON_CODES == kE2m1) { // their signs are extended
      const auto bytes = load_streamed<uint8_t, 64>(codes + 64 * pair).cast_to<int4>().unpack();
      const auto [first, second] = aie::interleave_unzip(bytes.extract<64>(0), bytes.extract<64>(1), 1);
      return {levels(first), levels(second)};
    } else {
      const auto [first, second] = load_pair<IRON_BITS>(codes, pair);
      return {levels(first.cast_to<int8_t>()), levels(second.cast_to<int8_t>())};
    }
  }
};

} // namespace
} // namespace iron
