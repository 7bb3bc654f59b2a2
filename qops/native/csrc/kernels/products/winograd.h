// Winograd's F(4×4, 3×3) in exact integers: 36 products where the direct method takes 144.
//
// The filter's transform is scaled by 24 along each axis to make it whole, so a result comes out
// 576 = 64 · 9 times too large, modulo 2^32. Nine has an inverse modulo 2^32, which leaves 26 bits
// of the true sum. That is all of it when the weights' magnitudes pass `kMostWeightSum`.
#pragma once

#include <array>
#include <memory>

#include "product.h"

namespace qops::QOPS_ISA::products::winograd {

constexpr int kOutputs = 4, kInputs = 6, kPoints = kInputs * kInputs;
constexpr int32_t kMostSum = 1 << 25, kMostWeightSum = kMostSum / 255;
constexpr int kWords = 2 * kLanes;

// The last is a quarter of what it should be, to fit 16 bits. `transform_sums` makes up for it.
inline std::array<int32_t, kInputs> transform_weights(int32_t a, int32_t b, int32_t c) {
  return {6 * a, -4 * (a + b + c), -4 * (a - b + c), a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c};
}

// Magnitudes grow at most tenfold, so two passes over ±255 fit 16 bits.
QOPS_INLINE std::array<Words, kInputs> transform_codes(const std::array<Words, kInputs>& d) {
  const Words a = d[4] - (d[2] << 2), b = d[3] - (d[1] << 2);
  const Words c = d[4] - d[2], e = (d[3] - d[1]) << 1;
  return {((d[0] - d[2]) << 2) + c, a + b, a - b, c + e, c - e, d[5] - d[3] - (e << 1)};
}

QOPS_INLINE std::array<Sums, kOutputs> transform_sums(const std::array<Sums, kInputs>& m) {
  const Sums a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = (m[3] - m[4]) << 1;
  return {m[0] + a + c, b + d, a + (c << 2), b + ((d + m[5]) << 2)};
}

QOPS_INLINE Sums divide_by_576(Sums sums) { return Sums(Ints(sums * 0x38e38e39u) >> 6); }

// Transformed weights, from the product's cache: for each panel and point, strips of steps of two
// input channels.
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
