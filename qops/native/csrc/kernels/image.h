// The rows of an [N, C, H, W] tensor, in which a pixel holds either all the channels or one.
#pragma once

#include "axes.h"

namespace qops::QOPS_ISA {

inline bool is_channels_last(const qops_tensor& t) {
  return t.sizes[1] > 1 && (t.strides[1] < t.strides[3] || t.strides[1] == 1);
}

// `pixels` pixels of `depth` channels each.
inline Axes<1> row_axes(const qops_tensor& t, int64_t depth, int64_t pixels) {
  return {{depth, {t.strides[1]}}, {pixels, {t.strides[3]}}};
}

}  // namespace qops::QOPS_ISA
