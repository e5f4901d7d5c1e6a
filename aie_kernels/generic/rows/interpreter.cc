// The interpreter of formulas. docs/formulas.md describes it, and iron/operators/rows/interpreter.py has the
// same structs, word for word.
//
// Values lie in the work area as f32, at places that the instructions name. One instruction works on a whole
// tile of values, or on a table with a value for each row. Tiles run on from row to row.
#include <iron/encode.h>
#include <iron/opcodes.h>

using namespace iron;
using namespace iron::formula;

#define IRON_OUT_OF_LINE __attribute__((noinline, no_builtin("memcpy")))

namespace {

constexpr unsigned kTile = 1024, kVectorBytes = 4 * kLanes, kInputBytes = 2048, kOutputBytes = 1024;
constexpr unsigned kMostHeld = 8, kMostInstructions = 54, kRowsCoreWords = 128;

enum Storage : uint32_t { kSingle, kBrain, kHalf, kTruth }; // f32, bf16, f16 and bool

enum Opcode : uint32_t {
  kFill,
  kWiden,
  kNarrow,
  kAdd,
  kMultiplyAdd,
  kCloseMultiplyAdd,
  kReciprocal,
  kRsqrt,
  kExp2,
  kLog2,
  kDecay,
  kTanh,
  kSignBits,
  kExtreme,
  kLess,
  kSelect,
  kColumns,
  kSpread,
  kSum,
  kPeak,
};

// Those that know of rows keep their `position` in one from tile to tile, and move on through their table.
struct Instruction {
  uint32_t opcode, out, a, b, c, position;
};

// Says where objects go in the work area, or come from, and how many of their values count.
struct Port {
  uint32_t storage, place, values, done;
};

struct Command {
  uint32_t for_the_rows_core[kRowsCoreWords];
  uint32_t followed[4]; // These are the counts of the core's loops,
  uint32_t runs, held_objects, tiles, a_objects, b_objects, out_objects; // and so are these.
  uint32_t values, rows;  // Those that are still to come, and the length of the tables.
  uint32_t constants_end; // Before this place, an operand is one vector that stands for a whole tile.
  uint32_t first_count, tile_count; // Of instructions: the first are run once, and the rest on each tile.
  uint32_t next_held;
  Port out, inputs[2 + kMostHeld];
  Instruction instructions[kMostInstructions];
};

static_assert(sizeof(Command) <= kInputBytes);

IRON_INLINE Command &command_of(uint8_t *bytes) { return *reinterpret_cast<Command *>(bytes); }
IRON_INLINE unsigned turns_for(unsigned values) {
  return at_least((values + kLanes - 1) / kLanes, kLeastTurns);
}
IRON_INLINE unsigned shift_of(uint32_t storage) { return storage == kSingle ? 2 : storage == kTruth ? 0 : 1; }

IRON_OUT_OF_LINE void widen(Input x, Output y, uint32_t storage, unsigned turns) {
  if (storage == kSingle) {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns)
      store(y + i * kVectorBytes, load<int32_t>(x + i * kVectorBytes));
  } else if (storage == kBrain) {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns)
      store(y + i * kVectorBytes, as_words(Sum(load<bfloat16>(x + i * 64))));
  } else if (storage == kHalf) {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns) {
      const Decoded d = decode<kF16>(x + i * 64);
      store(y + i * kVectorBytes, join_halves(with_sign(d.high, d.sign), d.low));
    }
  } else {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns) {
      const Bits flags = load<uint8_t>(x + i * 32).unpack().cast_to<int16_t>();
      const Bits truths = aie::select(as_bits(constant<kOne>()), i16(0), aie::lt(flags, i16(1)));
      store(y + i * kVectorBytes, as_words(Sum(as_bf16(truths))));
    }
  }
}

IRON_OUT_OF_LINE void narrow(Input x, Output y, uint32_t storage, unsigned turns) {
  if (storage == kSingle) {
    widen(x, y, storage, turns);
  } else if (storage == kBrain) {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns)
      store_sum<kBf16>(y + i * 64, Sum(load<float>(x + i * kVectorBytes)));
  } else if (storage == kHalf) {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns) {
      const Decoded d = decode<kF32>(x + i * kVectorBytes);
      store_as<kF16>(y + i * 64, magnitude<kF32>(d), d.sign, sticky<kF32>(d));
    }
  } else {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns)
      store(y + i * 32, aie::min(decode<kF32>(x + i * kVectorBytes).high, i16(1)).cast_to<uint16_t>().pack());
  }
}

// The bytes from one vector of each operand to the next.
struct Strides {
  unsigned a, b, c;
};

template <Opcode Op>
IRON_INLINE Words compute(const uint8_t *first, const uint8_t *second, const uint8_t *third) {
  const Words a = load<int32_t>(first);
  const auto b = [=]() IRON_ALWAYS { return load<int32_t>(second); };
  const auto c = [=]() IRON_ALWAYS { return load<int32_t>(third); };
  if constexpr (Op == kAdd) // c is the sign bit for a difference, and else zero.
    return as_words(aie::add(as_sum(a), as_sum(aie::add(b(), c()))));
  else if constexpr (Op == kMultiplyAdd)
    return wide::multiply_add<2>(a, b(), c());
  else if constexpr (Op == kCloseMultiplyAdd)
    return wide::multiply_add<3>(a, b(), c());
  else if constexpr (Op == kReciprocal)
    return wide::reciprocal(a);
  else if constexpr (Op == kRsqrt)
    return wide::rsqrt(a);
  else if constexpr (Op == kExp2)
    return formula::exp2(a);
  else if constexpr (Op == kLog2)
    return formula::log2(a);
  else if constexpr (Op == kDecay)
    return decay(a);
  else if constexpr (Op == kTanh)
    return formula::tanh(a, b());
  else if constexpr (Op == kSignBits) // b keeps or clears the sign, and c may flip it.
    return aie::add(aie::bit_and(a, b()), c());
  else if constexpr (Op == kExtreme)
    return extreme(a, b(), c());
  else if constexpr (Op == kLess)
    return less(a, b(), c());
  else
    return aie::select(b(), c(), aie::lt(size_of(a), 1));
}

// Each opcode has a loop of its own. They share one function, since a call site for each would not fit.
template <Opcode Op = kAdd>
IRON_INLINE void loop_of(uint32_t opcode, const uint8_t *a, const uint8_t *b, const uint8_t *c, uint8_t *out,
                         const Strides strides, unsigned turns) {
  if (opcode == Op) {
    IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns) {
      store(out, compute<Op>(a, b, c));
      a += strides.a, b += strides.b, c += strides.c, out += kVectorBytes;
    }
  } else if constexpr (Op != kSelect) {
    loop_of<Opcode(Op + 1)>(opcode, a, b, c, out, strides, turns);
  }
}

IRON_OUT_OF_LINE void map(uint32_t opcode, Input a, Input b, Input c, Output out, const Strides strides,
                          unsigned turns) {
  loop_of(opcode, a, b, c, out, strides, turns);
}

// The part of one row that is in this tile, as whole vectors. It has these lanes of the first and the last.
struct Segment {
  unsigned vectors;
  uint32_t first, last;
};

// Copies to a segment from any place. What it writes after the end, the next segment writes over.
IRON_OUT_OF_LINE void copy_to(Output out, const Segment s, Input aligned, unsigned lanes) {
  const Words before = load<int32_t>(out);
  IRON_PIPELINE_REPEATING (i, s.vectors) {
    const uint8_t *from = aligned + i * kVectorBytes;
    const auto low = load<int32_t, 16>(from), middle = load<int32_t, 16>(from + 64);
    const auto high = load<int32_t, 16>(from + 128);
    store(out + i * kVectorBytes, aie::concat(aie::shuffle_down_fill(low, middle, lanes),
                                              aie::shuffle_down_fill(middle, high, lanes)));
  }
  store(out, aie::select(before, load<int32_t>(out), aie::mask<kLanes>::from_uint32(s.first)));
}

IRON_INLINE void fill(uint8_t *out, const Segment s, const Words &value) {
  const Words first = aie::select(load<int32_t>(out), value, aie::mask<kLanes>::from_uint32(s.first));
  IRON_PIPELINE_REPEATING (i, s.vectors)
    store(out + i * kVectorBytes, value);
  store(out, first);
}

// Folds the lanes of a segment. Where it has too few vectors for the loop, the rest have no lanes.
template <class Fold> IRON_INLINE void for_each_vector(const uint8_t *x, const Segment s, Fold fold) {
  uint32_t lanes = s.first;
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, at_least(s.vectors, kLeastTurns)) {
    const bool is_last = i + 1 >= s.vectors;
    fold(load<int32_t>(x + i * kVectorBytes),
         aie::mask<kLanes>::from_uint32(is_last ? lanes & s.last : lanes));
    lanes = is_last ? 0 : ~0u;
  }
}

// These two keep what they know of a row at `carry`, and return it as one word. For a peak, the vector after
// that says which: it holds the sign bit for a minimum.

IRON_INLINE uint32_t sum(const uint8_t *x, const Segment s, uint8_t *carry, bool goes_on) {
  // Each lane adds its values in order, so a row's bits do not depend on where the tiles cut it.
  Sum total = as_sum(goes_on ? load<int32_t>(carry) : everywhere(0));
  for_each_vector(x, s, [&](const Words &v, const auto &lanes) IRON_ALWAYS {
    total = aie::add(total, as_sum(aie::select(0, v, lanes)));
  });
  store(carry, as_words(total));
  return bits(aie::reduce_add(total.to_vector<float>()));
}

IRON_INLINE uint32_t peak(const uint8_t *x, const Segment s, uint8_t *carry, bool goes_on) {
  const uint32_t flip = *reinterpret_cast<uint32_t *>(carry + kVectorBytes);
  Words most = goes_on ? load<int32_t>(carry) : everywhere(INT32_MIN);
  for_each_vector(x, s, [&](const Words &v, const auto &lanes) IRON_ALWAYS {
    most = aie::max(most, aie::select(INT32_MIN, rank(v, everywhere(flip)), lanes));
  });
  store(carry, most);
  const int32_t best = aie::reduce_max(most);
  return uint32_t(best < 0 ? kSignBit - best : best) + flip;
}

// Runs an instruction that knows of rows of `op.c` values, on each segment of the tile in turn.
//   kColumns repeats the values at `op.a`, and reads a little to either side of them.
//   kSpread gives each row its value from the table at `op.a`.
//   kSum and kPeak fold each row of `op.a` into the table at `op.out`.
IRON_OUT_OF_LINE void run_by_rows(Instruction &op, uint8_t *work, unsigned count) {
  IRON_NO_UNROLL
  for (unsigned start = 0; start < count;) {
    const unsigned length = at_most(op.c - op.position, count - start), last = start + length - 1;
    const unsigned offset = start / kLanes * kVectorBytes, skipped = start % kLanes;
    const Segment s{last / kLanes - start / kLanes + 1, ~0u << skipped, ~0u >> (kLanes - 1 - last % kLanes)};
    const bool ends_row = op.position + length == op.c;
    if (op.opcode == kColumns) {
      const unsigned from = op.a + 4 * op.position - 4 * skipped;
      copy_to(work + op.out + offset, s, work + from / 64 * 64, from % 64 / 4);
    } else if (op.opcode == kSpread) {
      fill(work + op.out + offset, s, everywhere(*reinterpret_cast<const int32_t *>(work + op.a)));
      op.a += ends_row ? 4 : 0;
    } else {
      const uint8_t *x = work + op.a + offset;
      *reinterpret_cast<uint32_t *>(work + op.out) =
          op.opcode == kSum ? sum(x, s, work + op.b, op.position) : peak(x, s, work + op.b, op.position);
      op.out += ends_row ? 4 : 0;
    }
    op.position = ends_row ? 0 : op.position + length;
    start += length;
  }
}

IRON_OUT_OF_LINE void run(Instruction *op, unsigned instructions, uint8_t *work, unsigned constants_end,
                          unsigned count) {
  const Modes modes;
  const unsigned turns = turns_for(count);
  const auto stride = [=](uint32_t place) IRON_ALWAYS { return place < constants_end ? 0 : kVectorBytes; };
  IRON_NO_UNROLL
  for (Instruction *end = op + instructions; op != end; ++op) {
    uint8_t *out = work + op->out, *a = work + op->a;
    if (op->opcode == kFill) // It takes the word at `a`, or without one the word `c` itself.
      store(out, everywhere(op->a ? *reinterpret_cast<const int32_t *>(a) : int32_t(op->c)));
    else if (op->opcode == kWiden)
      widen(a, out, op->c, turns);
    else if (op->opcode == kNarrow)
      narrow(a, out, op->c, turns);
    else if (op->opcode <= kSelect)
      map(op->opcode, a, work + op->b, work + op->c, out, {stride(op->a), stride(op->b), stride(op->c)},
          turns);
    else
      run_by_rows(*op, work, count);
  }
}

// Counts off the values of a port that the next object has. Returns true if they are its last.
IRON_INLINE bool advance(Port &port, unsigned values) {
  const bool is_last = port.done + values >= port.values;
  port.done = is_last ? 0 : port.done + values;
  return is_last;
}

} // namespace

// Takes an object of stream 0 or 1, or with 2 one of the next operand that is held for the whole job.
extern "C" void formula_take(Input object, Output bytes, Output work, int32_t stream) {
  const Modes modes;
  Command &command = command_of(bytes);
  Port &port = command.inputs[stream < 2 ? stream : 2 + command.next_held];
  const unsigned values = kInputBytes >> shift_of(port.storage);
  widen(object, work + port.place + 4 * port.done, port.storage,
        turns_for(at_most(values, port.values - port.done)));
  command.next_held += advance(port, values) && stream == 2;
}

extern "C" void formula_begin(Output bytes, Output work) {
  Command &command = command_of(bytes);
  run(command.instructions, command.first_count, work, command.constants_end, command.rows);
}

extern "C" void formula_tile(Output bytes, Output work) {
  Command &command = command_of(bytes);
  const unsigned count = at_most(command.values, kTile);
  command.values -= count;
  run(command.instructions + command.first_count, command.tile_count, work, command.constants_end, count);
}

extern "C" void formula_give(Output bytes, Input work, Output object) {
  const Modes modes;
  Port &port = command_of(bytes).out;
  const unsigned values = kOutputBytes >> shift_of(port.storage);
  narrow(work + port.place + 4 * port.done, object, port.storage,
         turns_for(at_most(values, port.values - port.done)));
  advance(port, values);
}
