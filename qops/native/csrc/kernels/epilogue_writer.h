// The last stage of every kernel without packed weights: applies the epilogue to a row of values,
// quantizes them and stores them to `out`.
//
// Rows are dense. A row of fewer than `kVectorBytes` elements must have room for that many.
#pragma once

#include <cmath>

#include "byte_table.h"
#include "bytes.h"
#include "requantize.h"

namespace qops::QOPS_ISA {

inline constexpr qops_epilogue kNoEpilogue;

// Roughly the fewest elements that are worth handing to another thread.
inline constexpr int64_t kGrainElements = 1 << 16;

// Four vectors of floats, which is as many elements as one vector of bytes holds.
struct Quad {
  Floats v[4];

  // Builds a Quad whose vector `k` is `function(k)`.
  template <typename Function>
  static QOPS_INLINE Quad of(const Function& function) {
    return {{function(0), function(1), function(2), function(3)}};
  }
  static QOPS_INLINE Quad at(const void* floats, int64_t i) {
    const float* first = static_cast<const float*>(floats) + i;
    return of([=](int k) { return load<Floats>(first + k * kLanes); });
  }
  QOPS_INLINE void store_at(void* floats, int64_t i) const {
    for (int k = 0; k < 4; ++k) store(static_cast<float*>(floats) + i + k * kLanes, v[k]);
  }
  QOPS_INLINE Floats operator[](int k) const { return v[k]; }
};

// Loads a tensor's elements as floats in units of its scale: `code - zero_point` for a quantized
// tensor, and the values themselves for a float one.
class Reader {
 public:
  explicit Reader(const qops_tensor& t)
      : scale(is_float(t) ? 1.0f : float(element(t.scale))),
        bound(is_float(t) ? INFINITY : float((is_wide(t) ? 32768 : 255) + std::abs(zero_point(t)))),
        is_float_(is_float(t)),
        is_wide_(is_wide(t)),
        dequantize_(t) {}

  QOPS_INLINE Quad operator()(const uint8_t* row, int64_t i) const {
    if (is_float_) return Quad::at(row, i);
    if (!is_wide_) return codes(row, i);
    return Quad::of([&](int k) { return dequantize_.wide_steps(row + 2 * (i + k * kLanes)); });
  }
  QOPS_INLINE Quad codes(const uint8_t* row, int64_t i) const {
    return Quad::of([&](int k) { return dequantize_.steps(widen_bytes(row + i + k * kLanes)); });
  }

  float scale;
  float bound;  // An upper bound on the magnitude of the loaded values.

 private:
  bool is_float_, is_wide_;
  Dequantizer dequantize_;
};

// An output row, with the matching rows of the residual and of the float slopes. Those two are null
// where the epilogue has none.
struct Destination {
  uint8_t* out;
  const uint8_t* residual = nullptr;
  const void* slopes = nullptr;
};

// Applies an epilogue to rows of floats, and stores them in the dtype of `out`.
class EpilogueWriter {
 public:
  // Values come in units of `scale`. A finite `bound` on their magnitude allows folding all the
  // scales into one, which is faster but may round a near tie the other way.
  EpilogueWriter(float scale, float bound, const qops_epilogue& epilogue, const qops_tensor& out);

  // `values(i)` gives the Quad that starts at element `i`.
  template <typename Values>
  QOPS_INLINE void operator()(int64_t count, Destination to, const Values values) const {
    // A local copy stays in registers, whereas a stored byte could alias `*this`.
    const EpilogueWriter self = *this;
    if (self.is_folded_) {
      for_each_span(count, [&](int64_t i) { self.finish_folded(values(i), to, i); });
    } else if (self.only_rounds_) {
      for_each_span(count, [&](int64_t i) { self.round(values(i), to, i); });
    } else {
      for_each_span(count, [&](int64_t i) { self.finish(values(i), to, i); });
    }
  }

  bool is_folded() const { return is_folded_; }

  // Clamps codes to the range that the activation and `out` allow, and returns the bytes to store.
  // `codes` are unsigned: int8 codes come offset by 128. Valid only if `is_folded()`.
  QOPS_INLINE Bytes clamp_folded(Bytes codes) const {
    return min(max(codes, Bytes{} + low_), Bytes{} + high_) ^ flip_;
  }

 private:
  QOPS_INLINE void finish_folded(Quad x, Destination to, int64_t i) const {
    x = Quad::of([&](int k) { return multiply_add(x[k], splat(scale_), splat(zero_)); });
    if (to.residual) {
      const Quad y = residual_.codes(to.residual, i);
      x = Quad::of([&](int k) { return multiply_add(y[k], splat(residual_.scale), x[k]); });
    }
    const Bytes codes = saturate(
        {round_to_ints(x[0]), round_to_ints(x[1]), round_to_ints(x[2]), round_to_ints(x[3])});
    store(to.out + i, clamp_folded(codes));
  }

  QOPS_INLINE void finish(Quad x, Destination to, int64_t i) const {
    x = Quad::of([&](int k) { return x[k] * scale_ * gain_; });
    if (to.residual) {
      const Quad y = residual_(to.residual, i);
      x = Quad::of([&](int k) { return x[k] + y[k] * residual_.scale; });
    }
    if (activation_) {
      float spilled[kVectorBytes];
      x.store_at(spilled, 0);
      activate_in_place(*activation_, spilled, to.slopes, i);
      x = Quad::at(spilled, 0);
    }
    if (is_float_) return x.store_at(to.out, i);
    round(x, to, i);
  }

  QOPS_INLINE void round(Quad x, Destination to, int64_t i) const {
    const auto code = [&](int k) { return quantize_(x[k]) + int32_t{flip_}; };
    if (is_wide_) {
      narrow_to_shorts(to.out + 2 * i, code(0), code(1));
      return narrow_to_shorts(to.out + 2 * i + kVectorBytes, code(2), code(3));
    }
    store(to.out + i, saturate({code(0), code(1), code(2), code(3)}) ^ flip_);
  }

  // Out of line, so that the activations are compiled once.
  static void activate_in_place(const qops_epilogue& epilogue, float* quad, const void* slopes,
                                int64_t i);

  const qops_epilogue* activation_;
  Reader residual_;
  Quantizer quantize_;
  float scale_, gain_, zero_ = 0;
  uint8_t flip_, low_ = 0, high_ = 0;
  bool is_float_, is_wide_, only_rounds_, is_folded_ = false;
};

// Converts rows of `x` to `out` through an epilogue, by the cheapest means that applies: a table, a
// fixed-point sum or floats. The result is bit-exact with eager PyTorch unless there is a residual.
class Converter {
 public:
  Converter(const qops_tensor& x, const qops_epilogue& epilogue, const qops_tensor& out);

  // Whether each result is a byte that depends on one byte alone.
  bool is_table() const { return is_table_; }
  // Whether the conversion changes nothing, so that the caller may copy the elements instead.
  bool is_copy() const { return is_copy_; }

  void operator()(int64_t count, const uint8_t* x, Destination to) const;

 private:
  bool fit_sum(const qops_tensor& x, double slope, const qops_tensor& y, const qops_tensor& out);

  ByteTable table_;
  // A lookup with 16 bits on either side, which takes one element at a time.
  void (*look_up_)(const uint8_t* entries, int64_t count, const uint8_t* x, uint8_t* out) = nullptr;
  const uint8_t* entries_;
  FixedPoint sum_;
  uint8_t flips_[2];
  Reader read_;
  EpilogueWriter finish_;
  bool is_table_ = false, is_copy_ = false, is_sum_ = false;
};

}  // namespace qops::QOPS_ISA
