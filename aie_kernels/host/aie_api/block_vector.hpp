// AIE2P's block floats: tiles of bfp16ebs8, the streams that move them, and their product.
//
// A block is 9 bytes: an exponent E, and 8 signed mantissas m, each worth m * 2^(E - 133). A tile is 8
// blocks.
#pragma once

#include "mmul.hpp"

#if __AIE_ARCH__ == 21

namespace aie {

template <class T, unsigned N> class block_vector {
  static_assert(__is_same(T, bfp16ebs8) && N == 64, "the host offers tiles of bfp16ebs8 only");
  using Ints = host::lanes<int32, 64>;
  using Floats = host::lanes<float, 64>;

public:
  block_vector() = default;

  // The rest is for the host library, and is not part of aie_api.
  host::lanes<int8, 64> mantissas_;
  host::lanes<uint8, 8> exponents_;

  // A block takes its largest exponent, and one more if a mantissa then rounds up to 128.
  AIE_INLINE explicit block_vector(Floats values) {
    const Ints own = host::reinterpret<int32>(values) >> 23 & 0xff;
    values = own == 0 ? Floats(0) : values;
    Ints exponents = largest(own);
    exponents += largest(mantissas(values, exponents)) >> 7 == 1 ? Ints(1) : Ints(0);
    mantissas_ = host::convert<int8>(mantissas(values, exponents));
    exponents_ =
        host::convert<uint8>(host::permute<8, [](unsigned i) { return 8 * i; }>(exponents, exponents));
  }

  AIE_INLINE Ints exponents_down() const {
    return host::convert<int32>(host::permute<64, [](unsigned i) { return i / 8; }>(exponents_, exponents_));
  }
  AIE_INLINE Ints exponents_across() const {
    return host::convert<int32>(host::permute<64, [](unsigned i) { return i % 8; }>(exponents_, exponents_));
  }
  AIE_INLINE Floats floats() const {
    return scaled(host::convert<float>(mantissas_), exponents_down() - 133);
  }

  // v * 2^power, for any power that two exponents add up to. Subnormal results flush.
  AIE_INLINE static Floats scaled(Floats v, Ints power) {
    const Ints half = power >> 1;
    const auto factor = [](Ints p) { return host::reinterpret<float>(host::clamp(p + 127, 0, 254) << 23); };
    v = v * factor(half) * factor(power - half);
    return __builtin_elementwise_abs(v) < 0x1p-126f ? Floats(0) : v;
  }

private:
  AIE_INLINE static Ints largest(Ints v) {
    v = __builtin_elementwise_max(v, host::permute<64, [](unsigned i) { return i ^ 1; }>(v, v));
    v = __builtin_elementwise_max(v, host::permute<64, [](unsigned i) { return i ^ 2; }>(v, v));
    return __builtin_elementwise_max(v, host::permute<64, [](unsigned i) { return i ^ 4; }>(v, v));
  }

  AIE_INLINE static Ints mantissas(Floats values, Ints exponents) {
#if IRON_SIM
    if (__builtin_reduce_max(exponents) > 254)
      host::core->fault(host::core, "bfp16 has no code for an infinity, a NaN or an exponent above 254");
#endif
    const Floats steps = scaled(values, 133 - exponents), nearest = steps + 0x1.8p23f - 0x1.8p23f;
    const Ints whole = host::convert<int32>(nearest);
    return host::rounds_to_even() ? whole : nearest > steps || (steps == 0 && values < 0) ? whole - 1 : whole;
  }
};

namespace host {

using BlockTile = block_vector<bfp16ebs8, 64>;
constexpr unsigned kBlockTileBytes = 72;

struct Transposed {
  const BlockTile &tile;
};

// What the two kinds of stream share. Eight tiles take nine loads or stores, all on one slot.
template <class Byte> class BlockStream {
protected:
  Byte *bytes;
  unsigned tiles = 0; // since it was opened

  AIE_INLINE explicit BlockStream(Byte *start) : bytes(start) {
#if IRON_SIM
    if (uintptr_t(start) % 64)
      core->fault(core, "a stream of blocks must be opened on a multiple of 64 bytes");
#endif
  }

  AIE_INLINE Byte *next(Slot slot) {
    count(slot, kSim && tiles++ % 8 == 0 ? 2 : 1);
    require_inside(bytes, kBlockTileBytes, slot == kSlotS);
    return (bytes += kBlockTileBytes) - kBlockTileBytes;
  }
};

} // namespace host

template <class T, unsigned N> class block_vector_input_buffer_stream : host::BlockStream<const uint8> {
  host::Slot slot = host::kSlotA;
  bool follows_eighth_pop = false;

public:
  AIE_INLINE block_vector_input_buffer_stream(const T *start)
      : BlockStream(reinterpret_cast<const uint8 *>(start)) {
#if IRON_SIM
    if (++host::core->block_streams > 2)
      host::core->fault(host::core, "a third stream of blocks is open, but the core has two FIFO registers");
    slot = host::core->block_streams == 1 ? host::kSlotA : host::kSlotB;
#endif
  }
#if IRON_SIM
  ~block_vector_input_buffer_stream() { --host::core->block_streams; }
#endif
  block_vector_input_buffer_stream(const block_vector_input_buffer_stream &) = delete;

  AIE_INLINE block_vector<T, N> pop() {
    const uint8 *from = next(slot);
    follows_eighth_pop = tiles % 8 == 0;
    block_vector<T, N> tile;
    if constexpr (IRON_SIZING) { // The scalar code below would count, though the chip has none of it.
      __builtin_memcpy(&tile, from, host::kBlockTileBytes);
      return tile;
    }
    host::lanes<int64_t, 8> words;
    host::for_each<8>([&]<unsigned I>() __attribute__((always_inline)) {
      int64_t word;
      __builtin_memcpy(&word, from + 9 * I + 1, 8);
      tile.exponents_[I] = from[9 * I], words[I] = word;
    });
    tile.mantissas_ = host::reinterpret<int8>(words);
    return tile;
  }

  // Pops, and then skips so many tiles.
  AIE_INLINE block_vector<T, N> pop_seek(int skipped) {
#if IRON_SIM
    if (follows_eighth_pop)
      host::core->fault(host::core, "pop_seek gives wrong data just after the pop of an eighth tile");
#endif
    const block_vector<T, N> tile = pop();
    bytes += skipped * int(host::kBlockTileBytes), tiles += skipped, follows_eighth_pop = false;
    return tile;
  }
};

template <class T, unsigned N> class block_vector_output_buffer_stream : host::BlockStream<uint8> {
public:
  AIE_INLINE block_vector_output_buffer_stream(T *start) : BlockStream(reinterpret_cast<uint8 *>(start)) {}

  // It converts on the way.
  AIE_INLINE void push(const accum<accfloat, N> &values) { push(block_vector<T, N>(values.lanes_)); }

  AIE_INLINE void push(const block_vector<T, N> &tile) {
    uint8 *to = next(host::kSlotS);
    if constexpr (!IRON_SIZING) {
      const auto words = host::reinterpret<int64_t>(tile.mantissas_);
      host::for_each<8>([&]<unsigned I>() __attribute__((always_inline)) {
        const int64_t word = words[I];
        to[9 * I] = tile.exponents_[I];
        __builtin_memcpy(to + 9 * I + 1, &word, 8);
      });
    }
  }
};

AIE_INLINE host::Transposed op_transpose(const host::BlockTile &tile) { return {tile}; }

// B is [channel][k]. Each sum of eight products is an exact integer, which is scaled and then added.
template <> class mmul<8, 8, 8, bfp16ebs8, bfp16ebs8> {
  using Accum = accum<accfloat, 64>;
  Accum::Lanes sums;

public:
  AIE_INLINE mmul(const Accum &c) : sums(c.lanes_) {}

  AIE_INLINE void mac(const host::BlockTile &a, const host::Transposed &b) {
    if constexpr (IRON_SIZING) {
      host::count(host::kSlotV, 1);
      sums += host::convert<float>(a.mantissas_ * b.tile.mantissas_);
      return;
    }
    const auto turned =
        host::permute<64, [](unsigned i) { return i % 8 * 8 + i / 8; }>(b.tile.mantissas_, b.tile.mantissas_);
    host::Product<int8, 8> integers;
    integers.set(0);
    integers.mac(vector<int8, 64>(a.mantissas_), vector<int8, 64>(turned));
    const auto powers = a.exponents_down() + b.tile.exponents_across() - 266;
    sums = host::add_floats(sums, a.scaled(host::convert<float>(integers.get()), powers));
  }

  AIE_INLINE Accum to_accum() const { return Accum(sums); }
};

} // namespace aie

#endif
