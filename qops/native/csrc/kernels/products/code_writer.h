// The quick way from sums to bytes. The common epilogues commute with a positive scale, so they can
// work in the result's steps. That code has no time for NaN or overflow.
#pragma once

#include "product.h"
#include "row_program.h"

namespace qops::QOPS_ISA::products {

// The tables that every product has, in their order.
enum Table { kScales, kBiases, kSlopes, kResidualScales, kTables };

class CodeWriter {
 public:
  explicit CodeWriter(const Product& product);

  // Divides the tables by the result's scale and returns true, if neither NaN nor overflow can
  // arise with them. `length` is a multiple of kLanes.
  bool take(float* tables, int64_t length) const;

  // The residual's data is null if there is none.
  void operator()(const SumRows& rows, RowPlace out, RowPlace residual) const;

 private:
  template <qops_activation kActivation, bool kResidual = false>
  void write(SumRows rows, RowPlace out, RowPlace residual) const;

  const Product& product_;
  float inverse_scale_;
  int32_t zero_, low_, high_;  // Of unsigned codes.
};

}  // namespace qops::QOPS_ISA::products
