// Integer kernels for the patterns. Each result depends on the order in which objects arrive.
#include <aie_api/aie.hpp>

constexpr int kWords = 16; // of an object

extern "C" {

void sum_and_difference(const uint32_t *a, const uint32_t *b, uint32_t *sum, uint32_t *difference) {
  for (int i = 0; i < kWords; ++i) {
    sum[i] = a[i] + b[i] + 1;
    difference[i] = a[i] - b[i];
  }
}

void clear(uint32_t *state) {
  for (int i = 0; i < kWords; ++i)
    state[i] = 0;
}

void scan(const uint32_t *x, uint32_t *state) {
  for (int i = 0; i < kWords; ++i)
    state[i] = 3 * state[i] + x[i];
}

void copy(const uint32_t *from, uint32_t *to) { aie::store_v(to, aie::load_v<kWords>(from)); }

// Adds the third word of a command.
void salt(const uint32_t *state, const uint32_t *command, uint32_t *y) {
  for (int i = 0; i < kWords; ++i)
    y[i] = state[i] + command[2];
}

void step(const uint32_t *x, const uint32_t *w, uint32_t *sums) {
  for (int i = 0; i < kWords; ++i)
    sums[i] = 3 * sums[i] + x[i] * w[i];
}

// Takes about as many microseconds as its first word says.
void dawdle(const uint32_t *x, uint32_t *y) {
  for (volatile uint64_t i = 0; i < 1000ull * x[0];)
    i = i + 1;
  copy(x, y);
}

void halve(const float *x, float *y) {
  for (int i = 0; i < kWords; ++i)
    y[i] = x[i] * 0.5f;
}
}
