#include <cmath>

#include "elementwise.h"

namespace qops::QOPS_ISA {

void pool2d(const qops_context& context, const qops_pool2d_args& a) {
  const qops_window& window = a.window;
  const int64_t height = a.x.sizes[2], width = a.x.sizes[3];
  fill(context, a.out, kNoEpilogue, {}, [&](int64_t n, int64_t c, int64_t h, int64_t w) {
    double sum = 0;
    float largest = -INFINITY;
    int64_t inside = 0, padded = 0;
    for (int64_t i = 0; i < window.size[0]; ++i) {
      for (int64_t j = 0; j < window.size[1]; ++j) {
        const int64_t y = h * window.stride[0] - window.padding[0] + i * window.dilation[0];
        const int64_t x = w * window.stride[1] - window.padding[1] + j * window.dilation[1];
        padded += y < height + window.padding[0] && x < width + window.padding[1];
        if (y < 0 || y >= height || x < 0 || x >= width) continue;
        const float value = value_at(a.x, n, c, y, x);
        ++inside, sum += value, largest = std::max(largest, value);
      }
    }
    if (a.reduction == QOPS_MAX) return largest;
    return float(sum / (a.reduction == QOPS_AVG ? padded : inside));
  });
}

void adaptive_avg_pool2d(const qops_context& context, const qops_adaptive_avg_pool2d_args& a) {
  const int64_t *from = a.x.sizes, *to = a.out.sizes;
  fill(context, a.out, kNoEpilogue, {}, [&](int64_t n, int64_t c, int64_t h, int64_t w) {
    double sum = 0;
    int64_t count = 0;
    for (int64_t y = h * from[2] / to[2]; y < ceil_div((h + 1) * from[2], to[2]); ++y) {
      for (int64_t x = w * from[3] / to[3]; x < ceil_div((w + 1) * from[3], to[3]); ++x) {
        ++count, sum += value_at(a.x, n, c, y, x);
      }
    }
    return float(sum / count);
  });
}

}  // namespace qops::QOPS_ISA
