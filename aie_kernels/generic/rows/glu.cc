// SiLU or GELU of a, times b if there is an IRON_B.
#include <iron/activation.h>

using namespace iron;
using namespace iron::rows;

namespace {

#ifdef IRON_B
constexpr Format kUp = IRON_B;
#else
constexpr Format kUp = kBf16;
#endif

IRON_INLINE void multiply(Input gate, Input inverses, Input up, Output y, unsigned vectors) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, vectors) {
    const Bf16 activated = activate(load_value<IRON_A>(gate), inverses);
#ifdef IRON_B
    store(y, scaled(activated, load_value<IRON_B>(up)));
#else
    store(y, activated);
#endif
    gate += vector_bytes(IRON_A), up += vector_bytes(kUp), inverses += 128, y += 64;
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
    const uint8_t *gate = work + at.a + bytes_of(IRON_A, first), *up = work + at.b + bytes_of(kUp, first);
    denominators(gate, sums, vectors);
    invert_all(sums, inverses, vectors);
    multiply(gate, inverses, up, work + at.y + 2 * first, vectors);
  }
}
