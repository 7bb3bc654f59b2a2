#include "elementwise.h"

namespace qops::QOPS_ISA {

void pixel_shuffle(const qops_context& context, const qops_pixel_shuffle_args& a) {
  const int64_t r = a.factor;
  fill(context, a.out, kNoEpilogue, {}, [&](int64_t n, int64_t c, int64_t h, int64_t w) {
    return value_at(a.x, n, (c * r + h % r) * r + w % r, h / r, w / r);
  });
}

void pixel_unshuffle(const qops_context& context, const qops_pixel_unshuffle_args& a) {
  const int64_t r = a.factor;
  fill(context, a.out, kNoEpilogue, {}, [&](int64_t n, int64_t c, int64_t h, int64_t w) {
    return value_at(a.x, n, c / r / r, h * r + c / r % r, w * r + c % r);
  });
}

}  // namespace qops::QOPS_ISA
