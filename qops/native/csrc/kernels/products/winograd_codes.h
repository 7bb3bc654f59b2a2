// The codes of one tile, transformed for Winograd's method.
//
// The two bytes of 16-bit codes are transformed apart, which is exact. Where the tile's codes are
// small enough for their whole sums to come out, the bytes are then joined into one word at each
// point, and one product does for both. The few words that wrap leave carries, which a second
// product of just their squares makes up for.
#pragma once

#include "scratch.h"
#include "stage.h"
#include "winograd.h"

namespace qops::QOPS_ISA::products::winograd {

constexpr int kTileSquares = 24;

// For each of the 36 points, a row of numbers for each square. Strides are in vectors.
struct Points {
  Points() = default;

  // An odd stride spreads a square's points over the sets of the cache.
  Points(int64_t squares, int64_t vectors)
      : point_stride((squares * vectors) | 1), square_stride(vectors) {
    data = scratch<Sums>(kPoints * point_stride);
  }

  Sums* at(int point, int64_t square = 0) const {
    return data + point * point_stride + square * square_stride;
  }

  Sums* data = nullptr;
  int64_t point_stride = 0, square_stride = 0;
};

class Codes {
 public:
  // The "pixels" of `tiling` are squares. `weight_norm` is that of the largest filter.
  Codes(const Product& product, const Tiling& tiling, float weight_norm);

  void transform(const Tile& tile);

  // How many sets of points have sums of their own: two if the bytes stay apart.
  int bytes() const { return bytes_; }
  const Points& points(int byte) const { return points_[byte]; }

  // In units of 2^16. `carrying` has a bit for each square that has any at a point.
  const Points& carries() const { return points_[1]; }
  uint32_t carrying(int point) const { return carrying_[point]; }

 private:
  bool sums_fit(const Tile& tile) const;
  void join_bytes(int64_t squares);

  const Product& product_;
  const Tiling& tiling_;
  const int64_t inputs_;
  const float weight_norm_;
  Operand* band_;
  Points points_[2];
  int bytes_ = 1;
  uint32_t carrying_[kPoints] = {};
};

}  // namespace qops::QOPS_ISA::products::winograd
