// The input transform of Winograd's method, for one tile at a time.
//
// The two bytes of 16-bit codes are transformed separately, so that nothing overflows. If the
// tile's codes are small enough for their sums to fit 26 bits (see winograd.h), the bytes are then
// joined into one 16-bit word at each point, and one multiplication serves both. The few words that
// overflow leave carries, which are multiplied in a second pass over just their squares.
#pragma once

#include "scratch.h"
#include "stage.h"
#include "winograd.h"

namespace qops::QOPS_ISA::products::winograd {

constexpr int kTileSquares = 24;

// Transformed codes or sums, indexed by point, square and channel. Strides are in vectors.
struct Points {
  Points() = default;

  // An odd stride spreads a square's points over the cache sets, which avoids conflict misses.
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
  // `tiling` counts squares in place of pixels. `weight_norm` is the largest norm of any filter.
  Codes(const Product& product, const Tiling& tiling, float weight_norm);

  void transform(const Tile& tile);

  // The sets of points to multiply: two if the bytes of 16-bit codes were not joined, or else one.
  int bytes() const { return bytes_; }
  const Points& points(int byte) const { return points_[byte]; }

  // The carries of joined words, in units of 2^16. `carrying` is a mask of the squares that have
  // any carry at this point.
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
