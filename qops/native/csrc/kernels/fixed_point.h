// Requantizing 8-bit codes in 16-bit fixed point, which takes half the instructions that floats do.
// Only x86 uses it.
#pragma once

#include <cmath>

#include "bytes.h"
#include "requantize.h"

namespace qops::QOPS_ISA {

// Computes `clamp(floor(x_slope * x + y_slope * y + intercept))`, where all codes are int8.
struct FixedPoint {
  // A uint8 tensor is treated as int8 by flipping each code's top bit. These give a tensor's zero
  // point in that form, and the XOR mask that converts its codes.
  static double zero_of(const qops_tensor& t) { return zero_point(t) + sign_flip(t) - 128; }
  static uint8_t flip_of(const qops_tensor& t) { return sign_flip(t) ^ 0x80; }

  // Converts the coefficients to fixed point. Returns the number of fraction bits, or 0 if the
  // coefficients are too large. The formula then errs by less than two units of the last such bit.
  int fit(double x_slope, double y_slope, double intercept) {
    const double largest =
        std::max({std::abs(x_slope), std::abs(y_slope), std::abs(intercept) / 256});
    for (shift = 7; shift && !(largest * (256 << shift) < 32766);) --shift;
    if (!shift) return 0;
    slopes[0] = int16_t(std::lround(x_slope * (256 << shift)));
    slopes[1] = int16_t(std::lround(y_slope * (256 << shift)));
    // Each product is truncated, so a second one loses another half unit on average. Add it back.
    bias = int16_t(std::lround(intercept * (1 << shift) + (y_slope ? 0.5 : 0)));
    return shift;
  }

#ifdef QOPS_X86
  using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));

  // Multiplies `x + fractions / 256` by `slopes[operand]`. The products are 16 bits wide, so one
  // call covers only the first or the second half of each 16-byte part.
  template <bool kSecondHalf>
  QOPS_INLINE Shorts scale(int operand, Bytes x, Bytes fractions = Bytes{}) const {
    return Shorts(
        QOPS_X86(mulhi_epi16, zip<kSecondHalf>(fractions, x), Shorts{} + slopes[operand]));
  }

  // Adds the intercept to both halves, drops the fraction bits, and packs to int8 with saturation.
  QOPS_INLINE Bytes join(Shorts first, Shorts second) const {
    const auto whole = [&](Shorts v) {
      return Shorts(QOPS_X86(adds_epi16, v, Shorts{} + bias)) >> shift;
    };
    return Bytes(QOPS_X86(packs_epi16, whole(first), whole(second)));
  }
#endif

  int16_t slopes[2], bias;
  int shift;
};

}  // namespace qops::QOPS_ISA
