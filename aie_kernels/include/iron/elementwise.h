// For a kernel of your own that shares the rows unit's cores. docs/adding-an-operator.md has an example.
#pragma once

#include "encode.h"
#include "rows.h"
#include "wide.h"

namespace iron {

// This f32 in every lane.
IRON_INLINE Sum sum_of(float value) { return as_sum(everywhere(bits(value))); }

// a * b + c. The product is good to 2^-15, for finite values from 2^-100 to 2^100.
IRON_INLINE Sum multiply_add(const Sum &a, const Sum &b, const Sum &c) {
  return add_product<1>(c, split<2>(a), split<2>(b));
}

IRON_INLINE Sum multiply(const Sum &a, const Sum &b) { return product<1>(split<2>(a), split<2>(b)); }

template <class Function>
IRON_INLINE void map_vectors(Input a, Input b, Output y, unsigned count, Function function) {
  IRON_PIPELINE_AT_LEAST (kLeastTurns, i, rows::padded_vectors(count)) {
    const Sum first = rows::load_sum<IRON_A>(a + i * vector_bytes(IRON_A));
#ifdef IRON_B
    const Sum result = function(first, rows::load_sum<IRON_B>(b + i * vector_bytes(IRON_B)));
#else
    const Sum result = function(first);
#endif
    store_sum<IRON_Y>(y + i * vector_bytes(IRON_Y), result);
  }
}

// Calls `function` on each 32 values of this tile's one or two inputs, and stores what it returns.
template <class Function> IRON_INLINE void elementwise(uint8_t *work, Function function) {
  const Modes modes;
  const rows::Job &job = rows::job_of(work);
  map_vectors(work + job.at.a, work + job.at.b, work + job.at.y, job.count, function);
}

} // namespace iron
