// Each function of elementary.h on 1024 values.
#include <iron/elementary.h>

using namespace iron;

#define BOTH_FORMS(NAME)                                                                                     \
  extern "C" void NAME##_bf16(Input x, Output y) {                                                           \
    const Modes modes;                                                                                       \
    for (unsigned i = 0; i < 2048; i += 64)                                                                  \
      store(y + i, NAME(load<bfloat16>(x + i)));                                                             \
  }                                                                                                          \
  extern "C" void NAME##_f32(Input x, Output y) {                                                            \
    const Modes modes;                                                                                       \
    for (unsigned i = 0; i < 4096; i += 128)                                                                 \
      store(y + i, NAME(Sum(load<float>(x + i))).to_vector<float>());                                        \
  }

BOTH_FORMS(exp2)
BOTH_FORMS(reciprocal)
BOTH_FORMS(rsqrt)
