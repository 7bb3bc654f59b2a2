// Exact sums from the byte instruction that saturates, on x86 without VNNI.
//
// Weights lie in -128..127, so codes that add up to at most 256 cannot overflow 16 bits, whatever
// multiplies them. After a relu most codes are that small even eight at a time. So a `span` of 1, 2
// or 4 steps is summed in 16 bits, and the few lanes that would crowd it are spilled (spills.h).
// 64 products then take 2 + 1 / span instructions, where 16-bit operands take 4.
//
// The general kernel is compiled once more for this, with byte operands, as QOPS_SHORT_ISA.
#pragma once

#include "product.h"

namespace qops::QOPS_ISA::products {

constexpr int kMostCodeSum = 256;

// What a sample of the codes says. It steers only the speed, since any span is exact.
struct ShortSums {
  ShortSums(const Context& context, const Product& product);

  // With short sums if they save time, and else with this copy's own operands.
  void multiply(const Context& context, const Product& product) const;

  int span = 0;
  double cost = 1;  // Relative to this copy's own operands.
};

#ifdef __AVX2__
// A bit for each lane that has to go, so that no span's codes add up to too much in either half.
QOPS_INLINE uint32_t crowded_lanes(Bytes codes, int span) {
  const Words pairs = Words(QOPS_X86(maddubs_epi16, codes, Bytes{} + 1));
  Words totals = pairs;
  if (span >= 2) totals += Words(swap_lanes<1>(Sums(totals)));
  if (span == 4) totals += Words(swap_lanes<2>(Sums(totals)));
  const auto excess = [](Words v, int most) {
    return QOPS_X86(subs_epu16, v, Words{} + uint16_t(most));
  };
  const auto both =
      QOPS_X86(min_epu16, excess(totals, kMostCodeSum), excess(pairs, kMostCodeSum >> span / 2));
#ifdef __AVX512F__
  return _mm512_test_epi32_mask(both, both);
#else
  return _mm256_movemask_ps(__m256(Ints(both) != 0));
#endif
}
#endif

}  // namespace qops::QOPS_ISA::products
