// Computing a tensor a vector of elements at a time.
#pragma once

#include "epilogue.h"
#include "parallel.h"
#include "requantize.h"

namespace qops::QOPS_ISA {

using Index = int64_t[4];

inline float value_at(const qops_tensor& t, int64_t i, int64_t j, int64_t k, int64_t l) {
  const uint8_t* source = address(t, i, j, k, l);
  if (is_float(t)) return load<float>(source);
  const int32_t flip = sign_flip(t);
  return float((*source ^ flip) - flip - zero_point(t)) * float(element(t.scale));
}

// Stores the epilogue of `value(i, j, k, l)` in each element of `out`.
template <typename Value>
void fill(const qops_context& context, const qops_tensor& out, const qops_epilogue& epilogue,
          const qops_tensor& slope, const Value& value) {
  const Quantizer quantize(out);
  const int64_t* sizes = out.sizes;
  parallel_for(context, sizes[0] * sizes[1] * sizes[2], 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t i = row / sizes[2] / sizes[1], j = row / sizes[2] % sizes[1],
                    k = row % sizes[2];
      for (int64_t l = 0; l < sizes[3]; l += kLanes) {
        const int count = int(std::min<int64_t>(kLanes, sizes[3] - l));
        Floats v{}, slopes{};
        for (int m = 0; m < count; ++m) {
          v[m] = value(i, j, k, l + m) * epilogue.gain;
          if (epilogue.residual.data) v[m] += value_at(epilogue.residual, i, j, k, l + m);
          slopes[m] = slope.data ? value_at(slope, i, j, k, l + m) : element(epilogue.slope, j);
        }
        v = activate(epilogue, v, slopes);
        const Ints codes = quantize(v);
        for (int m = 0; m < count; ++m) {
          uint8_t* target = address(out, i, j, k, l + m);
          is_float(out) ? store<float>(target, v[m]) : store(target, uint8_t(codes[m]));
        }
      }
    }
  });
}

constexpr qops_epilogue kNoEpilogue{{}, {}, QOPS_NONE, 1, 0, 0};

}  // namespace qops::QOPS_ISA
