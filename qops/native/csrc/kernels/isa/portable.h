// Any processor: SSE2 on x86-64, NEON on 64-bit Arm, and plain C++ elsewhere.
#pragma once

#include "common.h"

namespace qops::QOPS_ISA::products {

constexpr OperandKind kOperandKind = OperandKind::kWords;

QOPS_INLINE Sums dot(Sums sums, Sums codes, Sums weights) {
  return dot_words(sums, codes, weights);
}

}  // namespace qops::QOPS_ISA::products
