// Scaling codes in 16 bits, which takes half the instructions that floats do. Only x86 uses it.
#pragma once

#include <cmath>

#include "bytes.h"
#include "requantize.h"

namespace qops::QOPS_ISA {

// `clamp(floor(slopes[0] * x + slopes[1] * y + intercept))`, where every code is seen as int8.
struct FixedPoint {
  // The zero point of a tensor's codes when seen as int8, and the mask that makes them so.
  static double zero_of(const qops_tensor& t) { return zero_point(t) + sign_flip(t) - 128; }
  static uint8_t flip_of(const qops_tensor& t) { return sign_flip(t) ^ 0x80; }

  // Gives the number of fraction bits, which is zero if the numbers do not fit. The result errs by
  // less than two units of the last of those bits.
  int fit(double x_slope, double y_slope, double intercept) {
    const double largest =
        std::max({std::abs(x_slope), std::abs(y_slope), std::abs(intercept) / 256});
    for (shift = 7; shift && !(largest * (256 << shift) < 32766);) --shift;
    if (!shift) return 0;
    slopes[0] = int16_t(std::lround(x_slope * (256 << shift)));
    slopes[1] = int16_t(std::lround(y_slope * (256 << shift)));
    // Two truncated products lose one unit more than one does.
    bias = int16_t(std::lround(intercept * (1 << shift) + (y_slope ? 0.5 : 0)));
    return shift;
  }

#ifdef QOPS_X86
  using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));

  // One half of the products of `x + fractions / 256`.
  template <bool kSecondHalf>
  QOPS_INLINE Shorts scale(int operand, Bytes x, Bytes fractions = Bytes{}) const {
    return Shorts(
        QOPS_X86(mulhi_epi16, zip<kSecondHalf>(fractions, x), Shorts{} + slopes[operand]));
  }

  // The two halves as int8, saturated.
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
