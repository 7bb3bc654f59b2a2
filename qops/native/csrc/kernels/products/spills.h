// The lanes of a band that are too large for short sums. They are multiplied one by one instead.
#pragma once

#include <vector>

#include "microkernel.h"
#include "scratch.h"

namespace qops::QOPS_ISA::products {

class Spills {
 public:
  // Moves them out of a band of `band_pixels` pixels of `inputs` codes, and leaves zeros.
  void take(uint8_t* band, int64_t band_pixels, int64_t inputs, int span);

  // Finds the step at which each of the result's pixels reads them. Offsets are the microkernel's.
  void place(const int32_t* pixels, int64_t count, const int32_t* steps, int64_t step_count);

  // Adds their products to the sums of the result's pixels `first..first + count`.
  void add(const Microkernel& kernel, int64_t first, int64_t count, uint32_t* sums) const;

 private:
  struct Spill {
    uint32_t pixel, step;
    uint32_t codes;  // Each pair of them adds up to kMostCodeSum at most.
  };

  // In the order of their pixels. Those of pixel `p` are `starts[p]..starts[p + 1]`.
  struct List {
    std::vector<Spill, ScratchAllocator<Spill>> spills;
    std::vector<uint32_t, ScratchAllocator<uint32_t>> starts;

    void index(int64_t pixels);
  };

  List in_band_, in_result_;
  uint32_t inputs_;
};

}  // namespace qops::QOPS_ISA::products
