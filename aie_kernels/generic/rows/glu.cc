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
IRON_INLINE void denominators(Input gate, Output sums, unsigned vectors) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, vectors) {
    store(sums, aie::add(exp2_in_range(exponent(load_value<IRON_A>(gate))), one()).to_vector<float>());
    gate += vector_bytes(IRON_A), sums += 128;
  }
}

IRON_INLINE void invert_all(Input sums, Output inverses, unsigned vectors) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, vectors) {
    const Inverse inverse = invert(split<2>(Sum(load<float>(sums))));
    store(inverses, inverse.guess);
    store(inverses + 64, inverse.correction);
    sums += 128, inverses += 128;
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

IRON_INLINE void multiply(Input gate, Input inverses, Input up, Output y, unsigned vectors) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, vectors) {
    const Inverse inverse{load<bfloat16>(inverses), load<bfloat16>(inverses + 64)};
    store(y, scaled(activate(load_value<IRON_A>(gate), inverse), load_value<IRON_B>(up)));
    gate += vector_bytes(IRON_A), up += vector_bytes(IRON_B), inverses += 128, y += 64;
  }
}

} // namespace

// A loop that works in place is not pipelined. So each half of the tile is done in turn, which leaves room
// for both its sums and their inverses.
extern "C" void IRON_NAME(Output work) {
  const Modes modes;
  const Places at = job_of(work).at;
  const unsigned count = job_of(work).count, half = job_of(work).tile / 2;
  uint8_t *sums = work + at.sum, *inverses = sums + 4 * half;
  IRON_NO_UNROLL
  for (unsigned first = 0; first < count; first += half) {
    const unsigned vectors = padded_vectors(at_most(count - first, half));
    const uint8_t *gate = work + at.a + bytes_of(IRON_A, first), *up = work + at.b + bytes_of(IRON_B, first);
    denominators(gate, sums, vectors);
    invert_all(sums, inverses, vectors);
    multiply(gate, inverses, up, work + at.y + 2 * first, vectors);
  }
}
