// The common calls of aie_api. Each kernel takes two vectors, and writes one result after another.
#include <iron/kernel.h>

using namespace iron;

template <class T> IRON_INLINE void calls(const T *in, T *out) {
  auto from = aie::cbegin_vector<kLanes>(in);
  const auto a = *from++, b = *from;
  const auto all = [](T value) { return aie::broadcast<T, kLanes>(value); };
  auto to = aie::begin_restrict_vector<kLanes>(out);
  *to++ = aie::min(a, b);
  *to++ = aie::max(a, T(3));
  *to++ = aie::clamp(a, T(-2), T(5));
  *to++ = aie::abs(a);
  *to++ = aie::neg(a);
  *to++ = aie::add(a, b);
  *to++ = aie::sub(a, T(1));
  *to++ = aie::select(a, T(0), aie::gt(a, b));
  *to++ = aie::select(T(0), b, aie::le(a, b));
  *to++ = aie::select(a, T(9), aie::neq(a, b));
  *to++ = aie::select(a, b, aie::mask<kLanes>::from_uint32(0x80000005u));
  *to++ = aie::shuffle_down_fill(a, b, 3);
  *to++ = aie::shuffle_down_rotate(a, 8);
  *to++ = aie::concat(aie::filter_even(a, 1), aie::filter_odd(b, 1));
  *to++ = aie::vector<T, kLanes>(a).insert(1, b.template extract<16>(0));
  to[0] = all(aie::reduce_add(a));
  to[1] = all(aie::reduce_min(a));
  to[2] = all(aie::reduce_max(a));
  to[3] = all(a[7]);
  to[4] = all(T(int(aie::lt(a, b).count())));
  to[5] = to[4];
  // A copy of what an iterator points at is no longer tied to the memory.
  auto copy = to[5];
  copy = b;
  to[6] = aie::max(copy, to[5]);
}

#define CALLS(NAME, T)                                                                                       \
  extern "C" void NAME(const T *in, T *out) {                                                                \
    const Modes modes;                                                                                       \
    calls(in, out);                                                                                          \
  }

CALLS(calls_int16, int16_t)
CALLS(calls_int32, int32_t)
CALLS(calls_bfloat16, bfloat16)
CALLS(calls_float32, float)

extern "C" void weighted(Input in, Output out) {
  const Modes modes;
  const auto both = load<bfloat16, 64>(in);
  const Bf16 a = both.extract<32>(0), b = both.extract<32>(1);
  store(out, aie::accumulate<32>(Sum(a), b, 3, a, b).to_vector<float>());
  const auto other = aie::concat(b, a);
  const auto wide =
      aie::accumulate<64>(aie::zeros<accfloat, 64>(), a.extract<8>(0), 2, both, other, other, both);
  store(out + 128, wide.to_vector<float>());
}

extern "C" void products(Input in, Output out) {
  const Modes modes;
  const Bf16 a = load<bfloat16>(in), b = load<bfloat16>(in + 64);
  const Sum squares = aie::mac_square(aie::mul_square(a), b);
  const Sum line = aie::sub(aie::mac(aie::mul(a, bfloat16(3)), b, bfloat16(2)), a);
  store(out, aie::neg(squares).to_vector<float>());
  store(out + 128, aie::concat(line.extract<16>(1), line.extract<16>(0)).to_vector<float>());
  store(out + 256, aie::bit_xor(aie::bit_not(load<int32_t>(in)), aie::broadcast<int32_t, kLanes>(0xff)));
}
