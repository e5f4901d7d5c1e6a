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

// The rounded limbs of any scale. An infinite or NaN one is all in the first limb.
template <Format F, unsigned N> IRON_INLINE Limbs<N> split_scale(const uint8_t *from) {
  if constexpr (F == kBf16) {
    return {load<bfloat16>(from)};
  } else {
    const Decoded d = decode<F>(from);
    const Bits kind = sticky<F>(d);
    const Sum value(join_halves(with_sign(d.high, d.sign), d.low));
    const Bits rounded = aie::min(aie::bit_and(kMagnitude, as_bits(narrow(value))), i16(kInfinity - 1));
    const Bf16 first = as_bf16(with_sign(aie::select(rounded, kind, is_special(kind)), d.sign));
    const Limbs<N - 1> rest = split<N - 1>(aie::msc(value, first, constant<kOne>()));
    Limbs<N> limbs{first};
    IRON_UNROLL
    for (unsigned i = 1; i < N; ++i)
      limbs.limb[i] = as_bf16(aie::select(as_bits(rest.limb[i - 1]), i16(0), is_special(kind)));
    return limbs;
  }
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

// v times a scale from `split_scale`. The large product comes first, so that an overflow keeps its sign.
// `finite` is v without its infinities, which a zero limb would turn into NaN.
template <unsigned N> IRON_INLINE Sum scaled(const Bf16 &v, const Bf16 &finite, const Limbs<N> &scale) {
  Sum sum = aie::mul(v, scale.limb[0]);
  IRON_UNROLL
  for (unsigned i = 1; i < N; ++i)
    sum = aie::mac(sum, finite, scale.limb[i]);
  return sum;
}

} // namespace iron
