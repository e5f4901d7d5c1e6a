// Streams of block floats, used rightly and in the three ways that go wrong on the chip.
#include <iron/bfp.h>

using namespace iron;

namespace {

// Sixteen tiles, each of which has its own number in every lane.
struct Tiles {
  alignas(64) uint8_t bytes[16 * kBfpTileBytes];

  Tiles() {
    const Modes modes;
    BfpWriter out(as_bfp(bytes));
    for (unsigned i = 0; i < 16; ++i)
      out.push(aie::accum<accfloat, 64>(aie::broadcast<bfloat16, 64>(bfloat16(float(i)))));
  }
};

void give(Output y, const BfpTile &tile) { store(y, aie::accum<accfloat, 64>(tile).to_vector<bfloat16>()); }

template <unsigned Pops> void seek_after(Output y) {
  const Tiles tiles;
  BfpReader in(as_bfp(tiles.bytes));
  for (unsigned i = 0; i < Pops; ++i)
    in.pop();
  in.pop_seek(2);
  give(y, in.pop());
}

} // namespace

extern "C" void seeking_after_seven(Input, Output y) { seek_after<7>(y); }
extern "C" void seeking_after_eight(Input, Output y) { seek_after<8>(y); }

extern "C" void opening_at_the_second(Input, Output y) {
  const Tiles tiles;
  give(y, BfpReader(as_bfp(tiles.bytes + kBfpTileBytes)).pop());
}

extern "C" void opening_three(Input, Output y) {
  const Tiles tiles;
  BfpReader first(as_bfp(tiles.bytes)), second(as_bfp(tiles.bytes)), third(as_bfp(tiles.bytes));
  give(y, third.pop());
}
