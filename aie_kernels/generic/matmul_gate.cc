// Activates a strip of gates, which matmul_ends.cc has left at the start of a GEMM's work area. They are kept
// at IRON_GATES_AT, until the strip that they multiply is finished. The arithmetic is that of rows/glu.cc.
#include <iron/activation.h>
#include <iron/matmul.h>

using namespace iron;
using namespace iron::rows;

namespace {

constexpr unsigned kHalf = kGemmRows / 2; // The sums have room for the denominators and inverses of so many.

IRON_INLINE void activate_all(Input gates, Input inverses, Output activated, unsigned rows) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, row, rows)
    store(activated + 64 * row, activate(load_value<kBf16>(gates + 64 * row), inverses + 128 * row));
}

} // namespace

extern "C" void matmul_gate(Output work, Output sums, Output state_bytes) {
  const Modes modes;
  const unsigned rows = State::at(state_bytes).command.rows;
  uint8_t *inverses = sums + kHalf * kRowSumsBytes;
  IRON_NO_UNROLL
  for (unsigned first = 0; first < rows; first += kHalf) {
    const unsigned count = at_least(at_most(rows - first, kHalf), kLeastTurns);
    denominators(work + 64 * first, sums, count);
    invert_all(sums, inverses, count);
    activate_all(work + 64 * first, inverses, work + IRON_GATES_AT + 64 * first, count);
  }
}
