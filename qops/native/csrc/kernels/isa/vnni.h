// AVX-VNNI (Intel since Alder Lake) and AVX-512 VNNI.
#pragma once

#include <isa/x86_assembly.h>

namespace qops::QOPS_ISA::products {

constexpr OperandKind kOperandKind = OperandKind::kUnsignedBytes;

QOPS_INLINE Sums dot(Sums sums, Sums codes, Sums weights) {
  return x86::vpdpbusd(sums, codes, weights);
}

QOPS_INLINE Sums dot_words(Sums sums, Sums codes, Sums weights) {
  return x86::vpdpwssd(sums, codes, weights);
}

}  // namespace qops::QOPS_ISA::products
