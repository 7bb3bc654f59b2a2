// Any function of one byte, applied a vector at a time.
#pragma once

#include <cstdint>

namespace qops::QOPS_ISA {

class ByteTable {
 public:
  // `results` is indexed by the stored byte. The other two are hints that let AVX2 use a cheaper
  // form where it gives the same results: the input's sign flip, and the function's usual slope.
  void assign(const uint8_t (&results)[256], uint8_t flip, double slope);

  bool is_identity() const { return is_identity_; }

  // Touches a whole vector even if `count` is smaller. The two rows must not overlap.
  void operator()(int64_t count, const uint8_t* source, uint8_t* target) const;

 private:
  // A line between two plateaus: `high[x / 16] + low[x % 16]`, plus one where x's bit is set.
  struct Line {
    uint8_t high[16], low[16], bits[2][16];
    uint8_t flip, first, last, before, after;
  };

  bool fit_line(uint8_t flip, double slope);

  alignas(64) uint8_t results_[256];
  Line line_;
  bool is_identity_ = false, is_line_ = false;
};

}  // namespace qops::QOPS_ISA
