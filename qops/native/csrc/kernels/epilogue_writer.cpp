#include "epilogue_writer.h"

#include "epilogue.h"

namespace qops::QOPS_ISA {
namespace {

// Whether requantizing int16 `x` to `out` leaves every code unchanged. Extreme scales are ruled
// out, because the round trip through float32 would overflow or underflow.
bool keeps_wide_codes(const qops_tensor& x, const qops_tensor& out) {
  const double scale = element(x.scale);
  return scale == element(out.scale) && scale > 1e-30 && scale < 1e30 &&
         zero_point(x) == zero_point(out) && out.qmax - out.qmin == UINT16_MAX;
}

template <typename Index, typename Entry>
void look_up(const uint8_t* entries, int64_t count, const uint8_t* x, uint8_t* out) {
  for (int64_t i = 0; i < count; ++i) {
    const Index index = load<Index>(x + i * sizeof(Index));
    store(out + i * sizeof(Entry), load<Entry>(entries + index * sizeof(Entry)));
  }
}

}  // namespace

EpilogueWriter::EpilogueWriter(float scale, float bound, const qops_epilogue& epilogue,
                               const qops_tensor& out)
    : activation_(epilogue.activation == QOPS_NONE ? nullptr : &epilogue),
      residual_(epilogue.residual),
      quantize_(out),
      scale_(scale),
      gain_(epilogue.gain),
      flip_(sign_flip(out)),
      is_float_(is_float(out)),
      is_wide_(is_wide(out)),
      only_rounds_(!is_float_ && !activation_ && !epilogue.residual.data && scale == 1 &&
                   gain_ == 1) {
  const bool only_clamps =
      !activation_ || epilogue.activation == QOPS_RELU || epilogue.activation == QOPS_HARDTANH;
  if (!holds_bytes(out) || is_wide(epilogue.residual) || !only_clamps || epilogue.has_slope) return;

  const double step = element(out.scale);
  const double folded = double{scale} * gain_ / step, folded_residual = residual_.scale / step;
  double largest = std::abs(folded) * bound;
  if (epilogue.residual.data) largest += std::abs(folded_residual) * residual_.bound;
  // Fold only if no value exceeds 2^17 quantization steps. Then fp32 errs by a few hundredths of a
  // step at most, and nothing is NaN.
  if (!(largest < 1 << 17)) return;

  is_folded_ = true;
  scale_ = float(folded);
  if (epilogue.residual.data) residual_.scale = float(folded_residual);
  zero_ = float(zero_point(out) + flip_);
  // The activation only clamps, so its results at the two infinities give the range of the codes.
  float ends[kVectorBytes] = {-INFINITY, INFINITY};
  activate_in_place(epilogue, ends, nullptr, 0);
  const Ints codes = quantize_(load<Floats>(ends));
  low_ = uint8_t(codes[0] + flip_);
  high_ = uint8_t(codes[1] + flip_);
}

__attribute__((noinline)) void EpilogueWriter::activate_in_place(const qops_epilogue& epilogue,
                                                                 float* quad, const void* slopes,
                                                                 int64_t i) {
  Quad x = Quad::at(quad, 0);
  activate(epilogue, x.v, [=](int k) {
    return slopes ? load<Floats>(static_cast<const float*>(slopes) + i + k * kLanes) : splat(1.0f);
  });
  x.store_at(quad, 0);
}

Converter::Converter(const qops_tensor& x, const qops_epilogue& epilogue, const qops_tensor& out)
    : entries_(epilogue.table),
      read_(x),
      finish_(read_.scale, epilogue.residual.data ? read_.bound : INFINITY, epilogue, out) {
  const double slope = double{read_.scale} * epilogue.gain / element(out.scale);
  if (epilogue.residual.data) {
    is_sum_ = finish_.is_folded() && holds_bytes(x) && fit_sum(x, slope, epilogue.residual, out);
    return;
  }
  if (epilogue.has_slope) return;
  if (entries_ && (is_wide(x) || is_wide(out))) {
    look_up_ = !is_wide(x)    ? look_up<uint8_t, uint16_t>
               : is_wide(out) ? look_up<uint16_t, uint16_t>
                              : look_up<uint16_t, uint8_t>;
    return;
  }
  if (!holds_bytes(x) || !holds_bytes(out)) {
    is_copy_ = x.dtype == out.dtype && epilogue.activation == QOPS_NONE && epilogue.gain == 1 &&
               (is_float(x) || keeps_wide_codes(x, out));
    return;
  }
  uint8_t results[256];
  epilogue.table ? void(std::memcpy(results, epilogue.table, 256))
                 : (*this)(256, kEveryByte.data(), {results});
  // Fitting a formula to the table takes as long as 4096 look-ups, so a smaller tensor skips the
  // fit by passing a slope of 0.
  const bool is_small = out.sizes[0] * out.sizes[1] * out.sizes[2] * out.sizes[3] < 4096;
  table_.assign(results, x, out, is_small || epilogue.table ? 0 : slope);
  is_table_ = true;
  is_copy_ = table_.is_identity();
}

// Tries to express `x + y`, requantized to `out`, in 16-bit fixed point with enough precision.
bool Converter::fit_sum(const qops_tensor& x, double slope, const qops_tensor& y,
                        const qops_tensor& out) {
  const double y_slope = element(y.scale) / element(out.scale);
  // Fixed point rounds ties up, not to even. Slopes that are short binary fractions, such as 0.5,
  // make ties common, and would bias the result.
  const auto are_whole = [&](double times) {
    return std::fmod(slope * times, 1) == 0 && std::fmod(y_slope * times, 1) == 0;
  };
  if (are_whole(1 << 16) && !are_whole(1)) return false;
  const double intercept = FixedPoint::zero_of(out) + 0.5 - slope * FixedPoint::zero_of(x) -
                           y_slope * FixedPoint::zero_of(y);
  flips_[0] = FixedPoint::flip_of(x);
  flips_[1] = FixedPoint::flip_of(y);
  return sum_.fit(slope, y_slope, intercept) >= 5;
}

void Converter::operator()(int64_t count, const uint8_t* x, Destination to) const {
  if (is_table_) return table_(count, x, to.out);
  if (look_up_) return look_up_(entries_, count, x, to.out);
#ifdef QOPS_X86
  if (is_sum_) {
    return for_each_span(count, [=, sum = sum_, finish = finish_, x_flip = flips_[0],
                                 y_flip = flips_[1]](int64_t i) {
      const Bytes a = load<Bytes>(x + i) ^ x_flip, b = load<Bytes>(to.residual + i) ^ y_flip;
      const Bytes codes = sum.join(sum.scale<false>(0, a) + sum.scale<false>(1, b),
                                   sum.scale<true>(0, a) + sum.scale<true>(1, b));
      store(to.out + i, finish.clamp_folded(codes ^ 0x80));
    });
  }
#endif
  finish_(count, to, [read = read_, x](int64_t i) { return read(x, i); });
}

}  // namespace qops::QOPS_ISA
