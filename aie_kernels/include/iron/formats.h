// The number formats that kernels read and write.
#pragma once

namespace iron {

enum Format { kF32, kF16, kBf16, kE4m3, kE5m2, kE2m1, kE8m0, kInt4, kInt8, kInt32 };

constexpr unsigned bits_of(Format f) {
  return f == kF32 || f == kInt32 ? 32 : f == kF16 || f == kBf16 ? 16 : f == kE2m1 || f == kInt4 ? 4 : 8;
}

// Of 32 values.
constexpr unsigned vector_bytes(Format f) { return 4 * bits_of(f); }

// How many bf16 values it takes to hold one exactly, as their sum.
constexpr unsigned limbs_of(Format f) { return f == kF32 ? 3 : f == kF16 ? 2 : 1; }

// A float format that the chip has no type for. The last three are codes, without the sign.
struct Minifloat {
  int mantissa_bits, bias, emax, largest, infinity, nan;
};

constexpr int kAbsent = -1;

constexpr Minifloat minifloat(Format f) {
  return f == kF16    ? Minifloat{10, 15, 15, 0x7bff, 0x7c00, 0x7e00}
         : f == kE5m2 ? Minifloat{2, 15, 15, 0x7b, 0x7c, 0x7f}
         : f == kE4m3 ? Minifloat{3, 7, 8, 0x7e, kAbsent, 0x7f}
                      : Minifloat{1, 1, 2, 0x7, kAbsent, kAbsent};
}

} // namespace iron
