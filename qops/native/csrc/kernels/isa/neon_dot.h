// Arm's dot product: phones since 2018, Apple's M series, and Graviton 2.
#pragma once

#include "common.h"

namespace qops::QOPS_ISA::products {

constexpr OperandKind kOperandKind = OperandKind::kSignedBytes;

// Assembly, because GCC copies the accumulators around the intrinsics.
QOPS_INLINE Sums dot(Sums sums, Sums codes, Sums weights) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(codes));
  return sums;
}

// Four codes in the first lane of a vector register, where the type `float` puts them. The indexed
// form of `sdot` repeats that lane by itself, which saves a broadcast.
struct Lane {
  float bits;
};
QOPS_INLINE Lane load_lane(const uint8_t* codes) { return load<Lane>(codes); }

QOPS_INLINE Sums dot(Sums sums, Lane codes, Sums weights) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(codes.bits));
  return sums;
}

}  // namespace qops::QOPS_ISA::products
