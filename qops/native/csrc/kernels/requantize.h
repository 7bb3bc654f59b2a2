// Dequantizing and quantizing vectors, with the same rounding as eager PyTorch.
#pragma once

#include <algorithm>

#include "simd.h"
#include "tensor.h"

namespace qops::QOPS_ISA {

// Flipping this bit of a byte maps int8 onto uint8 in order, so one code path serves both.
inline uint8_t sign_flip(const qops_tensor& t) { return t.dtype == QOPS_INT8 ? 0x80 : 0; }

// Callers do not validate a zero point that comes in a tensor, so it is clamped to keep the
// conversion to int32 defined.
inline int32_t zero_point(const qops_tensor& t, int64_t channel = 0) {
  return int32_t(std::clamp(element(t.zero_point, channel), -65536.0, 65536.0));
}

class Dequantizer {
 public:
  explicit Dequantizer(const qops_tensor& t)
      : scale_(float(element(t.scale))),
        zero_(float((1 << 23) + zero_point(t) + sign_flip(t))),
        bits_(kBitsOf2To23 | sign_flip(t)) {}

  // Returns `code - zero_point` (quantization steps). Each lane holds a stored byte, zero-extended.
  QOPS_INLINE Floats steps(Ints bytes) const { return Floats(bytes ^ bits_) - zero_; }

  // The same for a vector of 16-bit codes in memory.
  QOPS_INLINE Floats wide_steps(const uint8_t* codes) const {
    return to_floats(widen_shorts(codes) + (1 << 23)) - zero_;
  }

  QOPS_INLINE Floats operator()(Ints bytes) const { return steps(bytes) * scale_; }

 private:
  // The bit pattern of the float 2^23. Putting a byte b in its low bits gives the float 2^23 + b,
  // which saves an int-to-float conversion.
  static constexpr int32_t kBitsOf2To23 = 0x4b000000;

  float scale_, zero_;
  int32_t bits_;
};

class Quantizer {
 public:
  explicit Quantizer(const qops_tensor& t)
      : inverse_scale_(float(1.0 / element(t.scale))),
        zero_(zero_point(t)),
        low_(float(t.qmin - zero_)),
        high_(float(t.qmax - zero_)) {}

  // NaN gives the code 0, as eager's cast does.
  QOPS_INLINE Ints operator()(Floats values) const {
    const Floats steps = clamp(values * inverse_scale_, low_, high_);
    // The addition is unsigned, because NaN rounds to an arbitrary integer that may overflow.
    using Bits = uint32_t __attribute__((vector_size(kVectorBytes)));
    return Ints(Bits(round_to_ints(steps)) + uint32_t(zero_)) & (steps == steps);
  }

 private:
  float inverse_scale_;
  int32_t zero_;
  float low_, high_;
};

}  // namespace qops::QOPS_ISA
