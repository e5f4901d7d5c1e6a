// int32 times a scale for each run of vectors, to bf16. A command says how long a run is.
// The core keeps the scales of kRuns runs, and with IRON_COLUMNS those of a panel's columns, as factors.
// With IRON_SCALAR there is only one run.
#include <iron/dequant_i32.h>

using namespace iron;

namespace {

constexpr unsigned kVectors = IRON_TILE / kLanes, kRuns = IRON_SIDE / vector_bytes(IRON_SCALES) * kLanes;
constexpr unsigned kLimbs = limbs_of(IRON_SCALES);

// The run, how many of its vectors have gone before, and how many of the panel's row.
struct Place {
  uint32_t run, phase, column;
};

struct Command {
  uint32_t loops[7];
  uint32_t run_vectors, row_vectors, columns_are_f32, columns_kept;
  Place step;    // from one of a core's tiles to its next
  Place next[2]; // for each core of the column
};

// Factors are kept in planes of `Plane` bytes: the powers, and then each of N limbs.
template <unsigned N, unsigned Plane, Format F> IRON_INLINE void keep(const uint8_t *from, uint8_t *to) {
  IRON_PIPELINE (i, IRON_SIDE / vector_bytes(F)) {
    const auto each = factor<F>(from + i * vector_bytes(F));
    store(to + 64 * i, each.power);
    IRON_UNROLL
    for (unsigned limb = 0; limb < N; ++limb)
      store_halves(to + 64 * i + Plane * (limb + 1),
                   limb < limbs_of(F) ? as_bits(each.mantissa.limb[limb]) : aie::zeros<int16_t, kLanes>());
  }
}

IRON_INLINE Factor<kLimbs> run_scale(const int16_t *at) {
  Factor<kLimbs> scale;
  scale.power = aie::broadcast<int16_t, kLanes>(*at);
  IRON_UNROLL
  for (unsigned limb = 0; limb < kLimbs; ++limb)
    scale.mantissa.limb[limb] = as_bf16(aie::broadcast<int16_t, kLanes>(at[kRuns * (limb + 1)]));
  return scale;
}

IRON_INLINE Factor<2> column_scales(const uint8_t *at) {
  return {{load<bfloat16>(at + 2 * IRON_PANEL), load<bfloat16>(at + 4 * IRON_PANEL)}, load<int16_t>(at)};
}

IRON_INLINE unsigned wrapped(unsigned value, unsigned limit) { return value < limit ? value : value - limit; }

IRON_INLINE Place after(const Place &from, const Command &command) {
  const unsigned phase = from.phase + command.step.phase;
  return {wrapped(from.run + command.step.run + (phase >= command.run_vectors), kRuns),
          wrapped(phase, command.run_vectors),
          wrapped(from.column + command.step.column, command.row_vectors)};
}

} // namespace

extern "C" void dequant_i32_scales(Input side, Output scales) {
  const Modes modes;
  keep<kLimbs, 2 * kRuns, IRON_SCALES>(side, scales);
}

#if IRON_COLUMNS
extern "C" void dequant_i32_columns(Input side, Output words, Output columns) {
  const Modes modes;
  Command &command = *reinterpret_cast<Command *>(words);
  uint8_t *to = columns + 64 * command.columns_kept;
  if (command.columns_are_f32)
    keep<2, 2 * IRON_PANEL, kF32>(side, to);
  else
    keep<2, 2 * IRON_PANEL, kBf16>(side, to);
  command.columns_kept += IRON_SIDE / vector_bytes(kBf16) >> command.columns_are_f32;
}
#endif

extern "C" void dequant_i32_runs(Input acc, Output words, int32_t core, Input scales, Input columns,
                                 Output out) {
  const Modes modes;
  Command &command = *reinterpret_cast<Command *>(words);
  const Place at = command.next[core];
  command.next[core] = after(at, command);
  const unsigned run_vectors = command.run_vectors, row_vectors = command.row_vectors;
  const int16_t *run = reinterpret_cast<const int16_t *>(scales) + (IRON_SCALAR ? 0 : at.run);
  unsigned in_run = run_vectors - at.phase, column = at.column;
  IRON_NO_UNROLL
  for (unsigned left = kVectors; left;) {
    // A row ends where a run does, unless there is only one.
    const unsigned count = !IRON_SCALAR   ? at_most(left, in_run)
                           : IRON_COLUMNS ? at_most(left, row_vectors - column)
                                          : left;
    const Factor<kLimbs> scale = run_scale(run);
    IRON_PIPELINE_REPEATING (i, count) {
      if constexpr (IRON_COLUMNS)
        store(out + 64 * i, dequantize(acc + 128 * i, scale, column_scales(columns + 64 * (column + i))));
      else
        store(out + 64 * i, dequantize(acc + 128 * i, scale));
    }
    acc += 128 * count, out += 64 * count;
    left -= count, run += !IRON_SCALAR, in_run = run_vectors, column = wrapped(column + count, row_vectors);
  }
}
