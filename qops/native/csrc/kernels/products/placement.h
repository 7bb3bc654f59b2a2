// Maps the sums of a slab to their addresses in a tensor that has the shape of the product's
// result, such as the output or the residual. Any pixel shuffle happens through this mapping.
#pragma once

#include "product.h"

namespace qops::QOPS_ISA::products {

class Placement {
 public:
  // `length` slots that are contiguous in the tensor, `offset` bytes from their pixel's address.
  struct Run {
    int64_t offset, length;
  };

  // Without a shuffle only the first run is stored, since any others are evenly spaced after it.
  static int64_t most_runs(const Product& product, Panel slab) {
    return product.shuffle == 1 ? 1 : slab.width;
  }

  // The caller provides `runs`, with room for `most_runs` entries.
  Placement(const Product& product, const Panels& panels, const qops_tensor& t, Panel slab,
            Run* runs);

  // Whether each row of kPanel sums is contiguous in the tensor, so that the epilogue can access it
  // in place. If not, the caller gathers or scatters through a buffer.
  bool is_direct() const { return row_stride_; }
  int64_t row_stride() const { return row_stride_; }
  uint8_t* first(Pixel start) const { return pixel_address(start) + runs_->offset; }

  // Copy `count` pixels from the tensor to a buffer that is laid out as the sums are, and back.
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
