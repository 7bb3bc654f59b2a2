// AVX2 and AVX-512 without VNNI. Their byte multiply (`vpmaddubsw`) saturates, so operands are
// widened to 16 bits.
#pragma once

#include <isa/x86_assembly.h>

namespace qops::QOPS_ISA::products {

constexpr OperandKind kOperandKind = OperandKind::kWords;

QOPS_INLINE Sums dot_words(Sums sums, Sums codes, Sums weights) {
  return x86::add_vpmaddwd(sums, codes, weights);
}

QOPS_INLINE Sums dot(Sums sums, Sums codes, Sums weights) {
  return dot_words(sums, codes, weights);
}

}  // namespace qops::QOPS_ISA::products
