// "Short sums" get exact results from vpmaddubsw, the saturating byte multiply of x86 without VNNI.
//
// That instruction multiplies unsigned bytes by signed ones and adds pairs into 16-bit sums.
// Whatever the weights, such a sum cannot overflow if its codes add up to little enough, which most
// do even eight at a time. So a `span` of 1, 2 or 4 steps is accumulated in 16 bits, and the few
// codes that could overflow it are multiplied separately (short/outliers.h). A vector of byte
// products then takes 2 + 1 / span instructions, where 16-bit operands take 4.
//
// Codes near 0, as after a relu, are the instruction's unsigned operand. Other codes are "centred":
// their distances from their mean are the signed operand, and an offset makes the weights unsigned.
//
// The general kernel is compiled once more for this, with byte operands, as QOPS_SHORT_ISA.
#pragma once

#include "product.h"

namespace qops::QOPS_ISA::products {

// Picks a `ShortPlan` from a sample of the codes. The choice affects only speed: any plan is exact.
struct ShortSums {
  ShortSums(const Context& context, const Product& product);

  // Runs the general kernel, with short sums if the plan has them.
  void multiply(const Context& context, const Product& product) const;

  ShortPlan plan;
  double cost = 1;  // The estimated time, relative to the kernel without short sums.
};

#ifdef __AVX2__
// Finds the outliers in a vector of codes: lanes that must be removed so that no 16-bit sum of a
// span can overflow. A lane feeds two such sums, one from each pair of its bytes.
template <int kSpan, bool kCentred>
class OutlierTest {
 public:
  explicit OutlierTest(const ShortPlan& plan)
      : centre_(Bytes{} + plan.centre),
        most_(Words{} + plan.most),
        share_(Words{} + uint16_t(plan.most / kSpan)) {}

  // Returns a mask with one bit set for each outlier lane.
  QOPS_INLINE uint32_t operator()(Bytes codes) const {
    if (!kCentred) return nonzero_lanes(excess(codes));
    const Bytes above = Bytes(QOPS_X86(subs_epu8, codes, centre_));
    const Bytes below = Bytes(QOPS_X86(subs_epu8, centre_, codes));
    return nonzero_lanes(excess(above) | excess(below) | Sums((above | below) & 0x80));
  }

 private:
  // Non-zero where a span's total exceeds the limit and this lane exceeds its even share of that.
  QOPS_INLINE Sums excess(Bytes amounts) const {
    const Words pairs = Words(QOPS_X86(maddubs_epi16, amounts, Bytes{} + 1));
    Words totals = pairs;
    if (kSpan >= 2) totals += Words(swap_lanes<1>(Sums(totals)));
    if (kSpan == 4) totals += Words(swap_lanes<2>(Sums(totals)));
    const auto over = QOPS_X86(subs_epu16, totals, most_);
    return Sums(kSpan == 1 ? over : QOPS_X86(min_epu16, over, QOPS_X86(subs_epu16, pairs, share_)));
  }

  static QOPS_INLINE uint32_t nonzero_lanes(Sums v) {
#ifdef __AVX512F__
    return _mm512_test_epi32_mask(Register(v), Register(v));
#else
    return _mm256_movemask_ps(__m256(Ints(v) == 0)) ^ 0xff;
#endif
  }

  Bytes centre_;
  Words most_, share_;
};

// Calls `body` with the `OutlierTest` specialization that matches the plan.
template <int kSpan = 4, typename Body>
QOPS_INLINE void with_outlier_test(const ShortPlan& plan, const Body& body) {
  if constexpr (kSpan > 1) {
    if (plan.span < kSpan) return with_outlier_test<kSpan / 2>(plan, body);
  }
  plan.weight_offset ? body(OutlierTest<kSpan, true>(plan)) : body(OutlierTest<kSpan, false>(plan));
}
#endif

}  // namespace qops::QOPS_ISA::products
