// Loops that do the same work as kernels whose cycles others have measured on the chips.
#include <iron/kernel.h>

using namespace iron;

namespace {

constexpr unsigned kValues = 1024;

// C (64 x 64) = A (64 x 32) * B (32 x 64), each as row-major tiles, on 2 x Across tiles of C at a time.
template <unsigned Rows, unsigned Across, class In, class Out>
IRON_INLINE void multiply(Input a, Input b, Output c) {
  constexpr unsigned kSteps = 32 / 8, kColumns = 64 / 8, kSize = 8 * Rows;
  for (unsigned row = 0; row < 64 / Rows; row += 2)
    for (unsigned column = 0; column < kColumns; column += Across) {
      aie::mmul<Rows, 8, 8, In, In> sums[2][Across];
      for (unsigned k = 0; k < kSteps; ++k) {
        aie::vector<In, kSize> left[2];
        aie::vector<In, 64> right[Across];
        IRON_UNROLL
        for (unsigned i = 0; i < 2; ++i)
          left[i] = load<In, kSize>(a + ((row + i) * kSteps + k) * kSize * sizeof(In));
        IRON_UNROLL
        for (unsigned i = 0; i < Across; ++i)
          right[i] = load<In, 64>(b + (k * kColumns + column + i) * 64 * sizeof(In));
        IRON_UNROLL
        for (unsigned i = 0; i < 2 * Across; ++i)
          sums[i / Across][i % Across].mac(left[i / Across], right[i % Across]);
      }
      IRON_UNROLL
      for (unsigned i = 0; i < 2 * Across; ++i)
        store(c + ((row + i / Across) * kColumns + column + i % Across) * kSize * sizeof(Out),
              sums[i / Across][i % Across].template to_vector<Out>());
    }
}

} // namespace

extern "C" void scale_int16(Input x, Output y) {
  const Bits three = aie::broadcast<int16_t, kLanes>(3);
  for (unsigned i = 0; i < 2 * kValues; i += 64)
    store(y + i, aie::mul(load<int16_t>(x + i), three).to_vector<int16_t>());
}

extern "C" void multiply_bf16(Input a, Input b, Output y) {
  const Modes modes;
  for (unsigned i = 0; i < 2 * kValues; i += 64)
    store(y + i, narrow(aie::mul(load<bfloat16>(a + i), load<bfloat16>(b + i))));
}

extern "C" void add_bf16(Input a, Input b, Output y) {
  const Modes modes;
  for (unsigned i = 0; i < 2 * kValues; i += 64)
    store(y + i, aie::add(load<bfloat16>(a + i), load<bfloat16>(b + i)));
}

extern "C" void narrow_f32(Input x, Output y) {
  const Modes modes;
  for (unsigned i = 0; i < kValues; i += kLanes)
    store(y + 2 * i, narrow(Sum(load<float>(x + 4 * i))));
}

extern "C" void zero_floats(Input, Output y) { clear<4 * 4096>(y); }

// A code in the low bits of 128.0 reads as 128 + code. Each group of 32 has a scale.
extern "C" void expand_uint4(Input codes, Input scales, Output y) {
  const Modes modes;
  const auto exponent = aie::broadcast<uint8_t, 64>(power_of_two(7) >> 8);
  for (unsigned i = 0; i < kValues; i += 64) {
    const auto [low, high] =
        aie::interleave_zip(load<uint8_t>(codes + i / 2).cast_to<uint4>().unpack(), exponent, 1);
    IRON_UNROLL
    for (unsigned half = 0; half < 2; ++half) {
      const Bf16 scale =
          as_bf16(aie::broadcast<int16_t, kLanes>(reinterpret_cast<const int16_t *>(scales)[i / 32 + half]));
      const Sum biased = aie::mul((half ? high : low).cast_to<bfloat16>(), scale);
      store(y + 2 * i + 64 * half, narrow(aie::msc(biased, constant<power_of_two(7)>(), scale)));
    }
  }
}

extern "C" void matmul_int8(Input a, Input b, Output c) { multiply<8, 2, int8_t, int16_t>(a, b, c); }

extern "C" void matmul_bf16(Input a, Input b, Output c) {
  const Modes modes;
  multiply<4, 4, bfloat16, bfloat16>(a, b, c);
}
