// x86's multiply-adds. They are assembly because GCC copies the accumulators around the intrinsics,
// or moves them to the stack.
#pragma once

#include "common.h"

#ifdef __AVX512F__
#define QOPS_ENCODING ""
#else
#define QOPS_ENCODING "%{vex%} "  // Or the assembler would pick the AVX-512 form.
#endif

namespace qops::QOPS_ISA::products::x86 {

QOPS_INLINE Sums vpdpbusd(Sums sums, Sums unsigned_bytes, Sums signed_bytes) {
  asm(QOPS_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

QOPS_INLINE Sums vpdpwssd(Sums sums, Sums a, Sums b) {
  asm(QOPS_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

QOPS_INLINE Sums add_vpmaddwd(Sums sums, Sums a, Sums b) {
  Sums products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

// The next two are volatile to keep them in source order, which needs the fewest registers.
QOPS_INLINE Sums vpmaddubsw(Sums unsigned_bytes, Sums signed_bytes) {
  Sums words;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(words) : "v"(unsigned_bytes), "v"(signed_bytes));
  return words;
}

QOPS_INLINE Sums add_vpmaddubsw(Sums words, Sums unsigned_bytes, Sums signed_bytes) {
  Sums products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(words), "=&v"(products)
               : "v"(unsigned_bytes), "v"(signed_bytes));
  return words;
}

// `vpdpbusd`, but each pair of products saturates at 16 bits.
QOPS_INLINE Sums saturating_dot(Sums sums, Sums unsigned_bytes, Sums signed_bytes) {
  // The ones stay in memory, because giving them a register would make an accumulator spill.
  static constexpr Words kOnes = Words{} + 1;
  Sums products;
  asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(products)
      : "v"(unsigned_bytes), "v"(signed_bytes), "m"(kOnes));
  return sums;
}

}  // namespace qops::QOPS_ISA::products::x86
