// Stands in for the library's header of this name where AVX-512 is emulated.
#pragma once

#ifndef QOPS_EMULATED
#include_next <isa/x86_assembly.h>
#else

#include "isa/common.h"

namespace qops::QOPS_ISA::products::x86 {

inline Sums add_vpmaddwd(Sums sums, Sums a, Sums b) { return sums + dot_halves(a, b); }
inline Sums vpdpwssd(Sums sums, Sums a, Sums b) { return add_vpmaddwd(sums, a, b); }
inline Sums vpmaddubsw(Sums a, Sums b) { return Sums(QOPS_X86(maddubs_epi16, a, b)); }

inline Sums add_vpmaddubsw(Sums words, Sums a, Sums b) {
  return Sums(Words(words) + Words(vpmaddubsw(a, b)));
}

inline Sums saturating_dot(Sums sums, Sums a, Sums b) {
  return add_vpmaddwd(sums, vpmaddubsw(a, b), Sums(Words{} + 1));
}

// One product alone cannot saturate.
inline Sums vpdpbusd(Sums sums, Sums a, Sums b) {
  return saturating_dot(saturating_dot(sums, a & 0x00ff00ff, b), a & 0xff00ff00, b);
}

}  // namespace qops::QOPS_ISA::products::x86

#endif
