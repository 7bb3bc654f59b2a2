// Outliers are the lanes of a band whose codes could overflow a 16-bit sum (../short_sums.h). They
// are zeroed in the band, and their products are added to the 32-bit sums one at a time.
#pragma once

#include <vector>

#include "products/microkernel.h"
#include "scratch.h"

namespace qops::QOPS_ISA::products {

class Outliers {
 public:
  Outliers(const ShortPlan& plan, int64_t inputs) : plan_(plan), inputs_(uint32_t(inputs)) {}

  // Moves the outliers out of a band of `band_pixels` pixels, and leaves zeros in their place. If
  // the plan is centred, this also subtracts the centre from the band's codes.
  void take(uint8_t* band, int64_t band_pixels);

  // Works out which output pixels read each outlier, and at which step, and computes `corrections`.
  // `pixels` and `steps` are the byte offsets that the microkernel takes.
  void place(const int32_t* pixels, int64_t count, const int32_t* steps, int64_t step_count);

  // For centred codes, the term for each output pixel that cancels the offset added to the weights.
  const uint32_t* corrections() const { return corrections_.data(); }

  // Adds the outliers' products to the sums of output pixels `first..first + count`.
  void add(const Microkernel& kernel, int64_t first, int64_t count, uint32_t* sums) const;

 private:
  template <typename T>
  using Vector = std::vector<T, ScratchAllocator<T>>;

  // An outlier lane, or one of the parts into which it is split so that vpmaddubsw cannot saturate.
  struct Outlier {
    uint32_t pixel, step, codes;
  };

  // Outliers sorted by pixel. Those of pixel `p` are items `starts[p]..starts[p + 1]`.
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
