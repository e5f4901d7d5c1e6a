// The interpreter of formulas. docs/formulas.md describes it, and iron/operators/rows/interpreter.py has the
// same structs, word for word.
//
// Values lie in the work area as f32, at places that the instructions name. One instruction works on a whole
// tile of values, or on a table with a value for each row. Tiles run on from row to row.
#include <iron/encode.h>
#include <iron/opcodes.h>
#include <iron/unaligned.h>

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
  kSubtract,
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
  kEqual,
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
  if constexpr (Op == kAdd)
    return as_words(aie::add(as_sum(a), as_sum(b())));
  else if constexpr (Op == kSubtract)
    return as_words(aie::sub(as_sum(a), as_sum(b())));
  else if constexpr (Op == kMultiplyAdd)
    return multiply_add<2>(a, b(), c());
  else if constexpr (Op == kCloseMultiplyAdd)
    return multiply_add<3>(a, b(), c());
  else if constexpr (Op == kReciprocal)
    return formula::reciprocal(a);
  else if constexpr (Op == kRsqrt)
    return formula::rsqrt(a);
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
  else if constexpr (Op == kEqual)
    return equal(a, b());
  else
    return aie::select(b(), c(), aie::lt(size_of(a), 1));
}

template <Opcode Op>
IRON_OUT_OF_LINE void map(Input a, Input b, Input c, Output out, const Strides strides, unsigned turns) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, turns) {
    store(out, compute<Op>(a, b, c));
    a += strides.a, b += strides.b, c += strides.c, out += kVectorBytes;
  }
}

// The part of one row that is in this tile, as whole vectors. The masks have its lanes in the first and last.
struct Segment {
  unsigned offset, vectors, skipped;
  aie::mask<kLanes> first, last;
};

// Visits each segment of rows of `op.c` values. `visit` is told if the row ends there.
template <class Visit> IRON_INLINE void for_each_segment(Instruction &op, unsigned count, Visit visit) {
  IRON_NO_UNROLL
  for (unsigned start = 0; start < count;) {
    const unsigned length = at_most(op.c - op.position, count - start), last = start + length - 1;
    const Segment segment{start / kLanes * kVectorBytes, last / kLanes - start / kLanes + 1, start % kLanes,
                          aie::mask<kLanes>::from_uint32(~0u << start % kLanes),
                          first_lanes(last % kLanes + 1)};
    const bool ends_row = op.position + length == op.c;
    visit(segment, ends_row);
    op.position = ends_row ? 0 : op.position + length;
    start += length;
  }
}

// What these two write after the end of a segment, the next one writes over.

IRON_INLINE Words load_anywhere(const uint8_t *aligned, unsigned lanes) {
  const auto low = load<int32_t, 16>(aligned), middle = load<int32_t, 16>(aligned + 64);
  const auto high = load<int32_t, 16>(aligned + 128);
  return aie::concat(aie::shuffle_down_fill(low, middle, lanes), aie::shuffle_down_fill(middle, high, lanes));
}

IRON_OUT_OF_LINE void copy_from_anywhere(Input aligned, unsigned lanes, Output out, unsigned vectors) {
  IRON_PIPELINE_REPEATING (i, vectors)
    store(out + i * kVectorBytes, load_anywhere(aligned + i * kVectorBytes, lanes));
}

// Repeats the `op.c` values at `op.a`, which has a vector's room on either side.
IRON_OUT_OF_LINE void columns(Instruction &op, uint8_t *work, unsigned count) {
  for_each_segment(op, count, [&](const Segment &s, bool) IRON_ALWAYS {
    uint8_t *out = work + op.out + s.offset;
    const Words before = load<int32_t>(out);
    const unsigned from = op.a + 4 * op.position - 4 * s.skipped;
    copy_from_anywhere(work + from / 64 * 64, from % 64 / 4, out, s.vectors);
    store(out, aie::select(before, load<int32_t>(out), s.first));
  });
}

// Gives each row its value from the table at `op.a`.
IRON_OUT_OF_LINE void spread(Instruction &op, uint8_t *work, unsigned count) {
  for_each_segment(op, count, [&](const Segment &s, bool ends_row) IRON_ALWAYS {
    uint8_t *out = work + op.out + s.offset;
    const Words value = everywhere(*reinterpret_cast<const int32_t *>(work + op.a));
    const Words first = aie::select(load<int32_t>(out), value, s.first);
    IRON_PIPELINE_REPEATING (i, s.vectors)
      store(out + i * kVectorBytes, value);
    store(out, first);
    op.a += ends_row ? 4 : 0;
  });
}

// Folds each row into the table at `op.out`. A row that goes on in the next tile is carried at `op.b`. For a
// peak, the vector after that says which: it holds the sign bit for a minimum.
template <Opcode Op> IRON_OUT_OF_LINE void reduce(Instruction &op, uint8_t *work, unsigned count) {
  constexpr int32_t kNothing = Op == kSum ? 0 : INT32_MIN;
  const Words flip = Op == kSum ? everywhere(0) : load<int32_t>(work + op.b + kVectorBytes);
  const auto both = [](const Words &a, const Words &b) IRON_ALWAYS {
    return Op == kSum ? as_words(aie::add(as_sum(a), as_sum(b))) : aie::max(a, b);
  };
  for_each_segment(op, count, [&](const Segment &s, bool ends_row) IRON_ALWAYS {
    const uint8_t *x = work + op.a + s.offset;
    const auto vector = [&](unsigned i) IRON_ALWAYS {
      const Words v = load<int32_t>(x + i * kVectorBytes);
      return Op == kSum ? v : rank(v, flip);
    };
    Words total = aie::select(kNothing, vector(0), s.vectors == 1 ? s.first & s.last : s.first);
    if (s.vectors > 1) {
      for_any_turns(s.vectors - 2, [&](unsigned i) IRON_ALWAYS { total = both(total, vector(i + 1)); });
      total = both(total, aie::select(kNothing, vector(s.vectors - 1), s.last));
    }
    if (op.position)
      total = both(total, load<int32_t>(work + op.b));
    if (!ends_row)
      return store(work + op.b, total);
    uint32_t word;
    if constexpr (Op == kSum) {
      word = bits(aie::reduce_add(total.cast_to<float>()));
    } else {
      const int32_t peak = aie::reduce_max(total);
      word = uint32_t(peak < 0 ? kSignBit - peak : peak) +
             *reinterpret_cast<uint32_t *>(work + op.b + kVectorBytes);
    }
    *reinterpret_cast<uint32_t *>(work + op.out) = word;
    op.out += 4;
  });
}

IRON_OUT_OF_LINE void run(Instruction *op, unsigned instructions, uint8_t *work, unsigned constants_end,
                          unsigned count) {
  const Modes modes;
  const unsigned turns = turns_for(count);
  const auto stride = [=](uint32_t place) IRON_ALWAYS { return place < constants_end ? 0 : kVectorBytes; };
  IRON_NO_UNROLL
  for (Instruction *end = op + instructions; op != end; ++op) {
    uint8_t *out = work + op->out;
    switch (op->opcode) {
#define IRON_MAP(OPCODE)                                                                                     \
  case OPCODE:                                                                                               \
    map<OPCODE>(work + op->a, work + op->b, work + op->c, out,                                               \
                {stride(op->a), stride(op->b), stride(op->c)}, turns);                                       \
    break;
      IRON_MAP(kAdd)
      IRON_MAP(kSubtract)
      IRON_MAP(kMultiplyAdd)
      IRON_MAP(kCloseMultiplyAdd)
      IRON_MAP(kReciprocal)
      IRON_MAP(kRsqrt)
      IRON_MAP(kExp2)
      IRON_MAP(kLog2)
      IRON_MAP(kDecay)
      IRON_MAP(kTanh)
      IRON_MAP(kSignBits)
      IRON_MAP(kExtreme)
      IRON_MAP(kLess)
      IRON_MAP(kEqual)
      IRON_MAP(kSelect)
    case kFill: // It takes the word at `a`, or without one the word `c` itself.
      store(out, everywhere(op->a ? *reinterpret_cast<const int32_t *>(work + op->a) : int32_t(op->c)));
      break;
    case kWiden:
      widen(work + op->a, out, op->c, turns);
      break;
    case kNarrow:
      narrow(work + op->a, out, op->c, turns);
      break;
    case kColumns:
      columns(*op, work, count);
      break;
    case kSpread:
      spread(*op, work, count);
      break;
    case kSum:
      reduce<kSum>(*op, work, count);
      break;
    default:
      reduce<kPeak>(*op, work, count);
    }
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
