// Views of the rows of an [N, C, H, W] tensor. A kernel treats a pixel as `depth` elements: all the
// channels if the layout is channels-last, and otherwise one.
#pragma once

#include "axes.h"

namespace qops::QOPS_ISA {

inline bool is_channels_last(const qops_tensor& t) {
  return t.sizes[1] > 1 && (t.strides[1] < t.strides[3] || t.strides[1] == 1);
}

// The loops over a row of `pixels` pixels, with `depth` channels each.
inline Axes<1> row_axes(const qops_tensor& t, int64_t depth, int64_t pixels) {
  return {{depth, {t.strides[1]}}, {pixels, {t.strides[3]}}};
}

}  // namespace qops::QOPS_ISA
