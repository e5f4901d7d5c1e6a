// What the matmul kernels agree on. A core computes 32 channels, which are half of a strip, from one record
// after another. iron/operators/matmul/layout.py describes the records, and design.py the command.
#pragma once

#include "kernel.h"

#ifdef IRON_TWINS
#include <twins/weights.hpp>
#endif

// A core may hold the kernels of several formats, so each has its format in its name.
#define IRON_JOINED(a, b) a##_##b
#define IRON_JOIN(a, b) IRON_JOINED(a, b)
#define IRON_TAGGED(name) IRON_JOIN(name, IRON_TAG)

namespace iron {

constexpr unsigned kSlice = 32, kSlices = 8; // values of K in a slice, and slices in a record
constexpr unsigned kGemmRows = 128;          // of one core
constexpr unsigned kBandRows = 8;            // multiplied at once

// Sums are plain rows, or 8x8 tiles, four to a band.
constexpr unsigned kTilesPerBand = kLanes / 8;
constexpr unsigned kRowSumsBytes = kLanes * 4, kBandSumsBytes = kBandRows * kRowSumsBytes;

// One row's quantized activations for one record: the codes, and then an f32 scale for each slice.
constexpr unsigned kQuantizedBytes = 288, kActivationScalesAt = kSlices * kSlice;

// This loads weights, each of which is read once.
#ifdef IRON_TWINS
using twins::load_streamed;
#else
template <class Lane, unsigned N> IRON_INLINE aie::vector<Lane, N> load_streamed(const uint8_t *from) {
  return load<Lane, N>(from);
}
#endif

// What each scale of the activations covers.
enum class Activations { kPlain, kRow, kSlice };

// The words of a command that kernels read. The loop counts follow them.
struct Command {
  int32_t slices;        // in all of K
  int32_t parts;         // calls for each record, each with `part_rows` rows of x
  int32_t half;          // of the strip, for a core that takes each in turn
  int32_t record_stride; // of staged records; zero where each record is an object
  int32_t has_bias, has_row_scales, has_channel_scales, has_integer_sums;
  int32_t rows, part_rows;
  int32_t has_tiles;    // of sums
  int32_t is_in_pieces; // a row leaves as two objects of f32, whatever the unit's own type is
  int32_t x_pitch;      // bytes from row to row in a part
  int32_t pairs;        // of values in all of K
  int32_t is_gated;     // a strip of gates comes before each strip, and multiplies it
};

// How far a core is through a strip, and what it has gathered for the end.
struct State {
  Command command;
  int32_t slices_left, part, record_at, staged_bytes, gathered_rows, finished_rows, piece, is_gates;
  alignas(64) uint8_t bias[kRowSumsBytes], channel_scales[kRowSumsBytes];
  int32_t row_scales[kGemmRows];

  IRON_INLINE static State &at(uint8_t *bytes) { return *reinterpret_cast<State *>(bytes); }

  // Of the present record.
  IRON_INLINE unsigned slices() const { return slices_left < int32_t(kSlices) ? slices_left : kSlices; }
  IRON_INLINE bool is_first_record() const { return slices_left == command.slices; }

  // Of the present part.
  IRON_INLINE unsigned first_row() const { return part * command.part_rows; }
  IRON_INLINE unsigned rows() const { return at_most(command.rows - first_row(), command.part_rows); }

  IRON_INLINE void keep_row_scale(unsigned row, const uint8_t *x) {
    row_scales[row % kGemmRows] = *reinterpret_cast<const int32_t *>(x + kActivationScalesAt);
  }

  IRON_INLINE void next_part() {
    if (++part < command.parts)
      return;
    part = staged_bytes = 0;
    slices_left -= kSlices;
    record_at += command.record_stride;
  }
};

static_assert(sizeof(State) == 896);

} // namespace iron
