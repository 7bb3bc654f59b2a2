// What the file of an instruction set builds on. Such a file defines:
//
//   kOperandKind  The form in which its multiply-add takes codes.
//   dot           In each 32-bit lane, `sums` plus the products of that lane's codes and weights.
//
// It may overload the templates below, and define a `MatrixUnit` with QOPS_MATRIX_UNIT.
#pragma once

#include "bytes.h"
#include "products/lookahead.h"

namespace qops::QOPS_ISA::products {

// The form of a multiply-add's input codes. Words are 16 bits wide, two to a lane, and have had
// their zero points subtracted. Bytes are four to a lane, and still include their zero points.
// Weights are signed in all three forms.
enum class OperandKind { kWords, kUnsignedBytes, kSignedBytes };

// Unsigned, so that a zero point far outside its dtype overflows without undefined behaviour.
using Sums = uint32_t __attribute__((vector_size(kVectorBytes)));

// In each lane, the sum of two products of signed 16-bit numbers.
QOPS_INLINE Sums dot_halves(Sums a, Sums b) {
#if defined(QOPS_X86)
  return Sums(QOPS_X86(madd_epi16, a, b));
#elif defined(__aarch64__)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Sums(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  const auto low = [](Sums v) { return Sums(Ints(v << 16) >> 16); };
  const auto high = [](Sums v) { return Sums(Ints(v) >> 16); };
  return low(a) * low(b) + high(a) * high(b);
#endif
}

// `dot` for 16-bit operands, whatever `kOperandKind` is. This and `load_lane` are templates so that
// an ISA's own plain function wins overload resolution.
template <typename = void>
QOPS_INLINE Sums dot_words(Sums sums, Sums codes, Sums weights) {
  return sums + dot_halves(codes, weights);
}

// Loads four bytes of codes, in the form in which `dot` multiplies them by every lane of weights.
template <typename = void>
QOPS_INLINE Sums load_lane(const uint8_t* codes) {
  return load<uint32_t>(codes) + Sums{};
}

// A microkernel's job: some pixels times a strip of packed weights, which holds a few vectors of
// output channels for each step. A step is one lane (four bytes) of the reduction, and `band` is
// the padded copy of the input. Step `s` of pixel `p` reads its codes at
// `band + pixels[p] + steps[s]`.
struct Strip {
  const uint8_t* band;
  const int32_t *steps, *steps_end;
  const Sums *weights, *initial;  // The sums start from `initial`.
  int64_t pitch;                  // The stride of the sums, from one pixel to the next.
  int64_t pixel_stride;           // The bytes between horizontally adjacent pixels in `band`.
  Lookahead& data;                // Memory to prefetch during the multiplication.
};

// The interface of a matrix unit, whose instructions multiply several pixels by several steps at
// once. This base class is the stand-in for an ISA that has none.
struct NoMatrixUnit {
  // How many pixels the unit may read past the last one, `pixel_stride` apart.
  static constexpr int kPixelsOverread = 0;

  // How many steps one instruction covers if the input is contiguous in runs of `run` steps, or 0
  // if the unit cannot be used.
  static int steps_at_once(int64_t /*run*/) { return 0; }

  // Reorders a strip of packed weights into the order that the unit reads.
  static void arrange(Sums* /*weights*/, int /*vectors*/, int64_t /*steps*/) {}

  // Each thread keeps an instance alive while it multiplies, which sets up any hardware state.
  explicit NoMatrixUnit(int /*steps*/) {}

  void multiply(const Strip&, int /*vectors*/, const int32_t* /*pixels*/, int /*count*/,
                uint32_t* /*sums*/) const {}
};

}  // namespace qops::QOPS_ISA::products
