// The lanes of a band that are too large for short sums. They are multiplied one by one instead.
#pragma once

#include <vector>

#include "products/microkernel.h"
#include "scratch.h"

namespace qops::QOPS_ISA::products {

class Outliers {
 public:
  Outliers(const ShortPlan& plan, int64_t inputs) : plan_(plan), inputs_(uint32_t(inputs)) {}

  // Moves them out of a band of `band_pixels` pixels and leaves zeros. It also centres the band's
  // codes, if the plan says so.
  void take(uint8_t* band, int64_t band_pixels);

  // Finds the step at which each of the result's pixels reads them. Offsets are the microkernel's.
  void place(const int32_t* pixels, int64_t count, const int32_t* steps, int64_t step_count);

  // For centred codes, what takes the weights' offset out of the sums of each pixel of the result.
  const uint32_t* corrections() const { return corrections_.data(); }

  // Adds their products to the sums of the result's pixels `first..first + count`.
  void add(const Microkernel& kernel, int64_t first, int64_t count, uint32_t* sums) const;

 private:
  template <typename T>
  using Vector = std::vector<T, ScratchAllocator<T>>;

  // A lane, or a part of one that is small enough for the byte multiply.
  struct Outlier {
    uint32_t pixel, step, codes;
  };

  // In the order of their pixels. Those of pixel `p` are `starts[p]..starts[p + 1]`.
  struct List {
    Vector<Outlier> items;
    Vector<uint32_t> starts;

    void index(int64_t pixels);
  };

  void total_pixels(const uint8_t* band, int64_t band_pixels);
  void take_lane(uint32_t place, uint32_t codes);
  template <int kVectors>
  void add_vectors(const Microkernel& kernel, const Outlier* each, const Outlier* end,
                   int64_t first, uint32_t* sums) const;

  ShortPlan plan_;
  uint32_t inputs_;
  bool pixels_match_ = false;  // Whether the band's pixels are the result's, as in a GEMM.
  List in_band_, in_result_;
  Vector<uint32_t> totals_, corrections_;
};

}  // namespace qops::QOPS_ISA::products
