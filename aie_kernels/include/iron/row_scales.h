// What the two passes of quantizing by rows agree on.
#pragma once

#include "rows.h"

namespace iron::rows {

// A scale far from one has no usable inverse, so the values are first moved by its exponent. This is what is
// added to their top halves.
IRON_INLINE int16_t move_for(int32_t scale) {
  const int exponent = scale >> 16 & kInfinity;
  return i16(exponent < power_of_two(-64) || exponent > power_of_two(64) ? kOne - exponent : 0);
}

} // namespace iron::rows
