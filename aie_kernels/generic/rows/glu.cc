// SiLU or GELU of a, times b. Both are g / (1 + 2^-p(g)), for a polynomial p.
#include <iron/elementary.h>
#include <iron/rows.h>

using namespace iron;
using namespace iron::rows;

namespace {

enum Activation { kSilu, kGelu };

// From this size on, the result is g or nothing.
constexpr int16_t kSaturated = power_of_two(IRON_ACTIVATION == kSilu ? 6 : 3);

// -log2(e) for SiLU. For GELU it is times sqrt(8 / pi), and the cubic term is 0.044715 of that.
constexpr float kLinear = IRON_ACTIVATION == kSilu ? -1.44269504f : -2.30220820f, kCubic = -0.10294324f;

constexpr float leading(float value) { return __builtin_bit_cast(float, bf16_bits(value) << 16); }

template <unsigned N> IRON_INLINE Sum exponent(const Limbs<N> &g) {
  const Limbs<2> linear{constant<bf16_bits(kLinear)>(), constant<bf16_bits(kLinear - leading(kLinear))>()};
  if constexpr (IRON_ACTIVATION == kSilu) {
    return product<1>(g, linear);
  } else {
    const Limbs<2> cubic{constant<bf16_bits(kCubic)>(), constant<bf16_bits(kCubic - leading(kCubic))>()};
    const Sum start = aie::add(Sum(linear.limb[0]), Sum(linear.limb[1]));
    return product<1>(g, split<2>(add_product<1>(start, split<2>(product<1>(g, g)), cubic)));
  }
}

// There are three loops, since one would be too long for a core to pipeline or for a CPU to overlap.
IRON_INLINE void denominators(Input gate, Output sums, unsigned count) {
  IRON_NO_UNROLL
  for (unsigned i = 0; i < count; i += kLanes, gate += vector_bytes(IRON_A), sums += 128)
    store(sums, aie::add(exp2_in_range(exponent(load_value<IRON_A>(gate))), one()).to_vector<float>());
}

IRON_INLINE void invert_all(Output sums, unsigned count) {
  IRON_NO_UNROLL
  for (unsigned i = 0; i < count; i += kLanes, sums += 128) {
    const Inverse inverse = invert(split<2>(Sum(load<float>(sums))));
    store(sums, inverse.guess);
    store(sums + 64, inverse.correction);
  }
}

template <unsigned N> IRON_INLINE Bf16 activate(const Limbs<N> &g, const Inverse &inverse) {
  const Sum rough = product<1>(g, Limbs<1>{inverse.guess});
  const Bits near = as_bits(narrow(aie::mac(rough, narrow(rough), inverse.correction)));
  // As integers, -infinity and the NaNs lie above all finite negative values. They are passed on.
  const Bits bits = as_bits(g.limb[0]),
             far = aie::select(bits, i16(0), aie::lt(bits, i16(kSign | kInfinity)));
  return as_bf16(aie::select(near, far, aie::ge(aie::bit_and(kMagnitude, bits), kSaturated)));
}

IRON_INLINE void multiply(Input gate, Input inverses, Input up, Output y, unsigned count) {
  IRON_NO_UNROLL
  for (unsigned i = 0; i < count; i += kLanes, inverses += 128, y += 64) {
    const Inverse inverse{load<bfloat16>(inverses), load<bfloat16>(inverses + 64)};
    store(y, scaled(activate(load_value<IRON_A>(gate), inverse), load_value<IRON_B>(up)));
    gate += vector_bytes(IRON_A), up += vector_bytes(IRON_B);
  }
}

} // namespace

extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Places at = job_of(work).at;
  const unsigned count = job_of(work).count;
  denominators(work + at.a, work + at.sum, count);
  invert_all(work + at.sum, count);
  multiply(work + at.a, work + at.sum, work + at.b, work + at.y, count);
}
