// Wide multiplication. The chip multiplies only bf16 quickly, so a wider value is a sum of bf16 limbs,
// largest first.
#pragma once

#include "decode.h"

namespace iron {

template <unsigned N> struct Limbs {
  Bf16 limb[N];
};

template <unsigned N> IRON_INLINE Limbs<N> load_limbs(const uint8_t *from) {
  Limbs<N> limbs;
  IRON_UNROLL
  for (unsigned i = 0; i < N; ++i)
    limbs.limb[i] = load<bfloat16>(from + 64 * i);
  return limbs;
}

template <unsigned N> class LimbTable {
  Table tables[N];

public:
  IRON_INLINE explicit LimbTable(const Limbs<N> &limbs) {
    IRON_UNROLL
    for (unsigned i = 0; i < N; ++i)
      tables[i].set(as_bits(limbs.limb[i]));
  }

  IRON_INLINE Limbs<N> operator[](unsigned group) const {
    Limbs<N> limbs;
    IRON_UNROLL
    for (unsigned i = 0; i < N; ++i)
      limbs.limb[i] = as_bf16(tables[i][group]);
    return limbs;
  }
};

// Each limb is rounded, so two of them hold 17 bits. `Truncate` costs more, but is exact on AIE2 in three
// limbs, cannot overflow, and gives all limbs the same sign.
template <unsigned N, bool Truncate = false> IRON_INLINE Limbs<N> split(Sum v) {
  Limbs<N> limbs;
  IRON_UNROLL
  for (unsigned i = 0; i + 1 < N; ++i) {
    if constexpr (Truncate)
      limbs.limb[i] = as_bf16(aie::filter_odd(v.to_vector<float>().cast_to<int16_t>(), 1));
    else
      limbs.limb[i] = narrow(v);
    v = aie::msc(v, limbs.limb[i], constant<kOne>());
  }
  limbs.limb[N - 1] = narrow(v);
  return limbs;
}

// Two limbs hold an f16 exactly, and an f32 to 17 bits. An infinite or NaN value is all in the first.
template <Format F> IRON_INLINE Limbs<2> split_decoded(const Decoded &d) {
  const Bits kind = sticky<F>(d);
  const auto special = is_special(kind);
  const Sum value = magnitude<F>(d);
  const Bits rounded = aie::min(as_bits(narrow(value)), i16(kInfinity - 1));
  const Bits rest = as_bits(narrow(aie::msc(value, as_bf16(rounded), constant<kOne>())));
  const Bits sign = aie::bit_and(kSign, d.sign);
  return {as_bf16(aie::bit_or(aie::select(rounded, kind, special), sign)),
          as_bf16(aie::select(aie::add(rest, sign), i16(0), special))};
}

// A weight's scale, in one limb for bf16 and else two.
template <Format F> IRON_INLINE auto split_scale(const uint8_t *from) {
  if constexpr (F == kBf16)
    return Limbs<1>{load<bfloat16>(from)};
  else
    return split_decoded<F>(decode<F>(from));
}

// Adds the products of limbs i and j with i + j <= Depth, smallest first.
template <unsigned Depth, unsigned A, unsigned B>
IRON_INLINE Sum add_product(Sum sum, const Limbs<A> &a, const Limbs<B> &b) {
  IRON_UNROLL
  for (unsigned i = 0; i < A; ++i)
    if (i <= Depth && Depth - i < B)
      sum = aie::mac(sum, a.limb[i], b.limb[Depth - i]);
  if constexpr (Depth == 0)
    return sum;
  else
    return add_product<Depth - 1>(sum, a, b);
}

template <unsigned Depth = 2, unsigned A, unsigned B>
IRON_INLINE Sum product(const Limbs<A> &a, const Limbs<B> &b) {
  return add_product<Depth>(aie::zeros<accfloat, kLanes>(), a, b);
}

// v times a weight's scale. The large product comes first, so that an overflow keeps its sign.
template <unsigned N> IRON_INLINE Bf16 scaled(const Bf16 &v, const Limbs<N> &scale) {
  const Sum large = aie::mul(v, scale.limb[0]);
  if constexpr (N == 1)
    return narrow(large);
  else
    return narrow(aie::mac(large, v, scale.limb[1]));
}

} // namespace iron
