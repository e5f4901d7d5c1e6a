// The part of AMD's aie_api that our kernels use, on clang's vector types.
//
// Only calls that the real library accepts are offered, with the same meaning. With IRON_SIM they also check
// addresses, follow the core's modes and its float adder, and count issue slots. Without it they assume what
// every kernel sets on entry: round to nearest even, and saturate.
#pragma once

#include "accum.hpp"
#include "accumulate.hpp"
#include "block_vector.hpp"
#include "core.hpp"
#include "elementwise.hpp"
#include "iterator.hpp"
#include "mmul.hpp"
#include "reduce.hpp"
#include "shuffle.hpp"
#include "vector.hpp"
