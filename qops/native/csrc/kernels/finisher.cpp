#include "finisher.h"

#include "epilogue.h"

namespace qops::QOPS_ISA {

Finisher::Finisher(float scale, float bound, const qops_epilogue& epilogue, const qops_tensor& out)
    : activation_(epilogue.activation == QOPS_NONE ? nullptr : &epilogue),
      residual_(epilogue.residual),
      quantize_(out),
      scale_(scale),
      gain_(epilogue.gain),
      flip_(sign_flip(out)),
      is_float_(is_float(out)) {
  const bool only_clamps =
      !activation_ || epilogue.activation == QOPS_RELU || epilogue.activation == QOPS_HARDTANH;
  if (is_float_ || !only_clamps) return;

  const double step = element(out.scale);
  const double folded = double{scale} * gain_ / step, folded_residual = residual_.scale / step;
  double largest = std::abs(folded) * bound;
  if (epilogue.residual.data) largest += std::abs(folded_residual) * residual_.bound;
  // Below this, fp32 errs by a few hundredths of a step at most, and nothing is NaN.
  if (!(largest < 1 << 17)) return;

  is_folded_ = true;
  scale_ = float(folded);
  if (epilogue.residual.data) residual_.scale = float(folded_residual);
  zero_ = float(zero_point(out) + flip_);
  float ends[kVectorBytes] = {-INFINITY, INFINITY};
  activate_in_place(epilogue, ends, nullptr, 0);
  const Ints codes = quantize_(load<Floats>(ends));
  low_ = uint8_t(codes[0] + flip_);
  high_ = uint8_t(codes[1] + flip_);
}

__attribute__((noinline)) void Finisher::activate_in_place(const qops_epilogue& epilogue,
                                                           float* quad, const void* slopes,
                                                           int64_t i) {
#pragma GCC unroll 1
  for (int k = 0; k < kVectorBytes; k += kLanes) {
    const Floats slope =
        slopes ? load<Floats>(static_cast<const float*>(slopes) + i + k) : Floats{};
    store(quad + k, activate(epilogue, load<Floats>(quad + k), slope));
  }
}

Converter::Converter(const qops_tensor& x, const qops_epilogue& epilogue, const qops_tensor& out)
    : read_(x),
      finish_(read_.scale, epilogue.residual.data ? read_.bound : INFINITY, epilogue, out) {
  if (epilogue.residual.data || epilogue.activation == QOPS_PRELU) return;
  if (is_float(x) || is_float(out)) {
    is_copy_ = x.dtype == out.dtype && epilogue.activation == QOPS_NONE && epilogue.gain == 1;
    return;
  }
  uint8_t bytes[256], results[256];
  for (int i = 0; i < 256; ++i) bytes[i] = uint8_t(i);
  (*this)(256, bytes, {results});
  table_.assign(results, sign_flip(x), double{read_.scale} * epilogue.gain / element(out.scale));
  is_table_ = true;
  is_copy_ = table_.is_identity();
}

void Converter::operator()(int64_t count, const uint8_t* x, Destination to) const {
  if (is_table_) return table_(count, x, to.out);
  finish_(count, to, [read = read_, x](int64_t i) { return read(x, i); });
}

}  // namespace qops::QOPS_ISA
