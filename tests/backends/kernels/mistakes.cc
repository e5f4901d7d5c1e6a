// Kernels on 128-byte objects, most with a mistake that the chip would not forgive.
#include <aie_api/aie.hpp>

extern "C" {

void square_forgetting_the_mode(const bfloat16 *x, bfloat16 *y) {
  for (int i = 0; i < 64; i += 32) {
    const auto v = aie::load_v<32>(x + i);
    aie::store_v(y + i, aie::mul(v, v).to_vector<bfloat16>());
  }
}

void square(const bfloat16 *x, bfloat16 *y) {
  aie::set_rounding(aie::rounding_mode::conv_even);
  square_forgetting_the_mode(x, y);
}

void square_setting_the_mode_late(const bfloat16 *x, bfloat16 *y) {
  square_forgetting_the_mode(x, y);
  aie::set_rounding(aie::rounding_mode::conv_even);
}

void load_misaligned(const int32_t *x, int32_t *y) { aie::store_v(y, aie::load_v<16>(x + 1)); }
void load_past_the_end(const int32_t *x, int32_t *y) { aie::store_v(y, aie::load_v<16>(x + 32)); }
void store_past_the_end(const int32_t *x, int32_t *y) { aie::store_v(y + 32, aie::load_v<16>(x)); }
void scalar_past_the_end(const int32_t *, int32_t *y) { y[32] = 0; }
void scalar_before_the_start(const int32_t *, int32_t *y) { y[-1] = 0; }
void write_to_the_input(int32_t *x, int32_t *) { x[0] += 1; }
void write_nothing(const int32_t *, int32_t *) {}
}
