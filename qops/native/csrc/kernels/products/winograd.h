// Winograd's F(4×4, 3×3) in exact integers: 36 multiplications where the direct method takes 144. A
// "square" is 4×4 outputs, computed from a 6×6 patch of the input. A "point" is one of the 36
// elements of a transformed patch or filter.
//
// The filter transform is scaled by 24 along each axis to make its coefficients integers, so a
// result comes out 576 = 64 · 9 times too large, modulo 2^32. Nine has an inverse modulo 2^32, and
// dividing by 64 leaves 26 bits of the true sum. For 8-bit codes that is the whole sum, as long as
// the magnitudes of a filter's weights add up to at most `kMostWeightSum`.
#pragma once

#include <array>
#include <memory>

#include "product.h"

namespace qops::QOPS_ISA::products::winograd {

constexpr int kOutputs = 4, kInputs = 6, kPoints = kInputs * kInputs;
constexpr int32_t kMostSum = 1 << 25, kMostWeightSum = kMostSum / 255;
constexpr int kWords = 2 * kLanes;

// The 1-D filter transform. Its last element is a quarter of the true value, to fit 16 bits, and
// `transform_sums` makes up for that.
inline std::array<int32_t, kInputs> transform_weights(int32_t a, int32_t b, int32_t c) {
  return {6 * a, -4 * (a + b + c), -4 * (a - b + c), a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c};
}

// The 1-D input transform. Magnitudes grow at most tenfold, so two passes over ±255 fit 16 bits.
QOPS_INLINE std::array<Words, kInputs> transform_codes(const std::array<Words, kInputs>& d) {
  const Words a = d[4] - (d[2] << 2), b = d[3] - (d[1] << 2);
  const Words c = d[4] - d[2], e = (d[3] - d[1]) << 1;
  return {((d[0] - d[2]) << 2) + c, a + b, a - b, c + e, c - e, d[5] - d[3] - (e << 1)};
}

// The 1-D output transform.
QOPS_INLINE std::array<Sums, kOutputs> transform_sums(const std::array<Sums, kInputs>& m) {
  const Sums a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = (m[3] - m[4]) << 1;
  return {m[0] + a + c, b + d, a + (c << 2), b + ((d + m[5]) << 2)};
}

// Divides exact multiples of 576: the constant is the inverse of 9 modulo 2^32.
QOPS_INLINE Sums divide_by_576(Sums sums) { return Sums(Ints(sums * 0x38e38e39u) >> 6); }

// The transformed and packed weights, kept in the product's cache. A header vector holds
// `are_exact` and `norm`. Each panel then has a set of strips for each point, with two input
// channels to a step.
class Weights {
 public:
  Weights(const Context& context, const Product& product, const Panels& panels);

  // Whether the results are exact whatever the codes. If not, nothing is packed.
  bool are_exact() const { return packed_ && static_cast<const Sums*>(packed_.get())[0][0]; }

  // The largest Euclidean norm of a filter.
  float norm() const { return static_cast<const Floats*>(packed_.get())[0][1]; }

  int64_t steps() const { return steps_; }
  const Sums* panel(int64_t index) const { return panel_in(packed_.get(), index); }

 private:
  Sums* panel_in(void* packed, int64_t index) const {
    return static_cast<Sums*>(packed) + 1 + index * panel_vectors_;
  }

  int64_t steps_, panel_vectors_;
  std::shared_ptr<void> packed_;
};

}  // namespace qops::QOPS_ISA::products::winograd
