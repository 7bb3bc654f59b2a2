// Where the sums of a slab belong in a tensor that has the shape of the product's result.
#pragma once

#include "product.h"

namespace qops::QOPS_ISA::products {

class Placement {
 public:
  // Slots that are neighbours in the tensor, and the first one's distance from its pixel in bytes.
  struct Run {
    int64_t offset, length;
  };

  // Without a shuffle the first run says it all, since the others are evenly spaced.
  static int64_t most_runs(const Product& product, Panel slab) {
    return product.shuffle == 1 ? 1 : slab.width;
  }

  // `runs` has room for `most_runs`.
  Placement(const Product& product, const Panels& panels, const qops_tensor& t, Panel slab,
            Run* runs);

  // Whether each row of kPanel sums is contiguous in the tensor. If not, it goes through a buffer.
  bool is_direct() const { return row_stride_; }
  int64_t row_stride() const { return row_stride_; }
  uint8_t* first(Pixel start) const { return pixel_address(start) + runs_->offset; }

  // These copy from and to a buffer that is laid out as the sums are.
  void gather(Pixel start, int64_t count, uint8_t* buffer) const;
  void scatter(Pixel start, int64_t count, uint8_t* buffer) const;

  void prefetch(Pixel start, int64_t count) const;

 private:
  uint8_t* pixel_address(Pixel pixel) const {
    return address(t_, pixel.image, 0, pixel.y * shuffle_, pixel.x * shuffle_);
  }
  template <bool kScatter>
  void move(Pixel start, int64_t count, uint8_t* buffer) const;

  const qops_tensor& t_;
  Panel slab_;
  int64_t shuffle_, pixel_stride_, row_stride_ = 0;  // Strides are in bytes.
  const Run* runs_;
};

}  // namespace qops::QOPS_ISA::products
