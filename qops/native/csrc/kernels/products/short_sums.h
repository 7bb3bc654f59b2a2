// Exact sums from the byte multiply that saturates, on x86 without VNNI.
//
// It multiplies unsigned bytes by signed ones into 16-bit sums. Those cannot overflow if the codes
// in them add up to little enough, whatever the weights, and most codes do even eight at a time. So
// a `span` of 1, 2 or 4 steps is summed in 16 bits, and the few codes that would overflow it are
// multiplied apart (short/outliers.h). 64 products then take 2 + 1 / span instructions, where
// 16-bit operands take 4.
//
// Codes near 0, as after a relu, are the unsigned side. Others are centred: their distances from
// their mean are the signed side, and an offset makes the weights unsigned.
//
// The general kernel is compiled once more for this, with byte operands, as QOPS_SHORT_ISA.
#pragma once

#include "product.h"

namespace qops::QOPS_ISA::products {

// Picks a plan from a sample of the codes. That steers only the speed, since any plan is exact.
struct ShortSums {
  ShortSums(const Context& context, const Product& product);

  // With short sums if they save time, and else with this copy's own operands.
  void multiply(const Context& context, const Product& product) const;

  ShortPlan plan;
  double cost = 1;  // Relative to this copy's own operands.
};

#ifdef __AVX2__
// Finds the lanes that have to go, so that neither 16-bit half of any span can overflow.
template <int kSpan, bool kCentred>
class OutlierTest {
 public:
  explicit OutlierTest(const ShortPlan& plan)
      : centre_(Bytes{} + plan.centre),
        most_(Words{} + plan.most),
        share_(Words{} + uint16_t(plan.most / kSpan)) {}

  // A bit for each of them.
  QOPS_INLINE uint32_t operator()(Bytes codes) const {
    if (!kCentred) return nonzero_lanes(excess(codes));
    const Bytes above = Bytes(QOPS_X86(subs_epu8, codes, centre_));
    const Bytes below = Bytes(QOPS_X86(subs_epu8, centre_, codes));
    return nonzero_lanes(excess(above) | excess(below) | Sums((above | below) & 0x80));
  }

 private:
  // Not zero where a span holds too much, and this lane more than its share of it.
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

// Calls `body` with the plan's test.
template <int kSpan = 4, typename Body>
QOPS_INLINE void with_outlier_test(const ShortPlan& plan, const Body& body) {
  if constexpr (kSpan > 1) {
    if (plan.span < kSpan) return with_outlier_test<kSpan / 2>(plan, body);
  }
  plan.weight_offset ? body(OutlierTest<kSpan, true>(plan)) : body(OutlierTest<kSpan, false>(plan));
}
#endif

}  // namespace qops::QOPS_ISA::products
