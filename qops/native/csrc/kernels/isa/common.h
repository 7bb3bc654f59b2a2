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

// Words are 16 bits wide, two to a lane, and have lost their zero points. Bytes are four to a lane,
// and keep them. Weights are signed in all three.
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

// `dot` for words, whatever the operands are.
template <typename = void>
QOPS_INLINE Sums dot_words(Sums sums, Sums codes, Sums weights) {
  return sums + dot_halves(codes, weights);
}

// Four bytes of codes, as `dot` takes them to multiply every lane.
template <typename = void>
QOPS_INLINE Sums load_lane(const uint8_t* codes) {
  return load<uint32_t>(codes) + Sums{};
}

// A microkernel's job: some pixels times a strip of packed weights, which is a few vectors of
// channels for each step. Step `s` of pixel `p` reads its codes at `band + pixels[p] + steps[s]`.
struct Strip {
  const uint8_t* band;
  const int32_t *steps, *steps_end;
  const Sums *weights, *initial;
  int64_t pitch;         // Of the sums, from pixel to pixel.
  int64_t pixel_stride;  // In the band, between neighbours in a row.
  Lookahead& data;
};

// Instructions that multiply several pixels by several steps at once. This one stands for none.
struct NoMatrixUnit {
  static constexpr int kPixelsOverread = 0;  // Past the last one, `pixel_stride` apart.

  // The steps that it takes at once where runs of `run` steps are contiguous, or 0 if it declines.
  static int steps_at_once(int64_t /*run*/) { return 0; }

  // Puts a strip of packed weights into the order that it reads.
  static void arrange(Sums* /*weights*/, int /*vectors*/, int64_t /*steps*/) {}

  // A thread holds one while it multiplies.
  explicit NoMatrixUnit(int /*steps*/) {}

  void multiply(const Strip&, int /*vectors*/, const int32_t* /*pixels*/, int /*count*/,
                uint32_t* /*sums*/) const {}
};

}  // namespace qops::QOPS_ISA::products
