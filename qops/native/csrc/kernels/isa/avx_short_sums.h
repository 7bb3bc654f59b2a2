// AVX2 and AVX-512 using their saturating byte multiply (`vpmaddubsw`), for codes that are small
// enough not to saturate it. See products/short_sums.h.
#pragma once

#include <isa/x86_assembly.h>

#define QOPS_SHORT_SUMS

namespace qops::QOPS_ISA::products {

constexpr OperandKind kOperandKind = OperandKind::kUnsignedBytes;

QOPS_INLINE Sums dot(Sums sums, Sums codes, Sums weights) {
  return x86::saturating_dot(sums, codes, weights);
}

}  // namespace qops::QOPS_ISA::products
