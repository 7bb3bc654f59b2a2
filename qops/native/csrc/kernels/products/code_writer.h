// The fast path that requantizes sums to 8-bit codes. The common epilogues commute with a positive
// scale, so the output scale is folded into the tables and values are computed in units of it. This
// path does not handle NaN or overflow: `take` rules them out, or else `run_rows` is used.
#pragma once

#include "product.h"
#include "row_program.h"

namespace qops::QOPS_ISA::products {

// The per-channel tables that every product has, in their order in memory.
enum Table { kScales, kBiases, kSlopes, kResidualScales, kTables };

class CodeWriter {
 public:
  explicit CodeWriter(const Product& product);

  // If this path supports the epilogue, and neither NaN nor overflow can arise, folds the output
  // scale into the tables and returns true. `length` is that of one table, a multiple of kLanes.
  bool take(float* tables, int64_t length) const;

  // The residual's data is null if there is none.
  void operator()(const SumRows& rows, RowPlace out, RowPlace residual) const;

 private:
  template <qops_activation kActivation, bool kResidual = false>
  void write(SumRows rows, RowPlace out, RowPlace residual) const;

  const Product& product_;
  float inverse_scale_;
  int32_t zero_, low_, high_;  // The output's zero point and bounds, as unsigned codes.
};

}  // namespace qops::QOPS_ISA::products
