#include "elementwise.h"

namespace qops::QOPS_ISA {

void pointwise(const qops_context& context, const qops_pointwise_args& a) {
  fill(context, a.out, a.epilogue, a.slope, [&](auto... index) {
    return value_at(a.x, index...) * (a.factor.data ? value_at(a.factor, index...) : 1.0f);
  });
}

}  // namespace qops::QOPS_ISA
