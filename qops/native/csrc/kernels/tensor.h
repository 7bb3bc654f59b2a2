// Reading a kernel's tensors and vectors.
#pragma once

#include <cstdint>

#include "kernels.h"

namespace qops::QOPS_ISA {

// Divides in 32 bits where the operands fit. On older x86 a 64-bit division is many times slower,
// which shows in the time of a small call.
inline int64_t ceil_div(int64_t a, int64_t b) {
  a += b - 1;
  return __builtin_constant_p(b) || uint64_t(a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline bool is_float(const qops_tensor& t) { return t.dtype == QOPS_FLOAT32; }
// Throughout the kernels, "wide" means 16-bit codes.
inline bool is_wide(const qops_tensor& t) { return t.dtype == QOPS_INT16; }
inline bool holds_bytes(const qops_tensor& t) { return !is_float(t) && !is_wide(t); }
inline int64_t element_size(const qops_tensor& t) { return is_float(t) ? 4 : is_wide(t) ? 2 : 1; }

inline uint8_t* address(const qops_tensor& t, int64_t i, int64_t j, int64_t k, int64_t l = 0) {
  const int64_t offset = i * t.strides[0] + j * t.strides[1] + k * t.strides[2] + l * t.strides[3];
  return static_cast<uint8_t*>(t.data) + offset * element_size(t);
}

inline double element(const qops_vector& vector, int64_t channel = 0) {
  if (!vector.data) return vector.value;
  const int64_t i = channel * vector.stride;
  switch (vector.dtype) {
    case QOPS_INT8:
      return static_cast<const int8_t*>(vector.data)[i];
    case QOPS_UINT8:
      return static_cast<const uint8_t*>(vector.data)[i];
    case QOPS_INT16:
      return static_cast<const int16_t*>(vector.data)[i];
    case QOPS_INT32:
      return static_cast<const int32_t*>(vector.data)[i];
    case QOPS_INT64:
      return double(static_cast<const int64_t*>(vector.data)[i]);
    case QOPS_FLOAT32:
      return static_cast<const float*>(vector.data)[i];
    case QOPS_FLOAT64:
      return static_cast<const double*>(vector.data)[i];
    default:
      return 0;
  }
}

}  // namespace qops::QOPS_ISA
