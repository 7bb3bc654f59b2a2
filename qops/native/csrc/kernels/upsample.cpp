#include "elementwise.h"

namespace qops::QOPS_ISA {
namespace {

struct Tap {
  int64_t first, second;
  float weight;
};

Tap tap(const qops_upsample_args& a, int axis, int64_t i) {
  const float step = a.steps[axis];
  const int64_t last = a.x.sizes[2 + axis] - 1;
  float position = (a.mode == QOPS_NEAREST || a.align_corners ? float(i) : float(i) + 0.5f) * step;
  if (a.mode == QOPS_BILINEAR && !a.align_corners) position = std::max(position - 0.5f, 0.0f);
  const int64_t first = std::min(int64_t(position), last);
  return {first, std::min(first + 1, last), std::min(position - float(first), 1.0f)};
}

}  // namespace

void upsample(const qops_context& context, const qops_upsample_args& a) {
  fill(context, a.out, a.epilogue, {}, [&](int64_t n, int64_t c, int64_t h, int64_t w) {
    const Tap y = tap(a, 0, h), x = tap(a, 1, w);
    if (a.mode != QOPS_BILINEAR) return value_at(a.x, n, c, y.first, x.first);
    const auto row = [&](int64_t i) {
      return (1 - x.weight) * value_at(a.x, n, c, i, x.first) +
             x.weight * value_at(a.x, n, c, i, x.second);
    };
    return (1 - y.weight) * row(y.first) + y.weight * row(y.second);
  });
}

}  // namespace qops::QOPS_ISA
