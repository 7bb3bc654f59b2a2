#include "code_writer.h"

#include <cmath>
#include <iterator>

#include "epilogue.h"

namespace qops::QOPS_ISA::products {
namespace {

// Rounds values that are in units of the output scale, and adds the zero point. The values must fit
// int32, and the caller saturates the result to bytes.
QOPS_INLINE Ints round_steps(Floats steps, int32_t zero) {
  return round_to_ints(kLanes > 4 ? steps : clamp(steps, -256, 256)) + zero;
}

}  // namespace

CodeWriter::CodeWriter(const Product& product) : product_(product) {
  const qops_epilogue& epilogue = product.epilogue;
  const qops_tensor& out = product.out;
  inverse_scale_ = float(1.0 / element(out.scale));
  zero_ = unsigned_zero(out);

  // An activation that only clamps narrows the range of the codes instead.
  const Quantizer quantize(out);
  const auto code_of = [&](float value) { return quantize(splat(value))[0] + sign_flip(out); };
  const bool hardtanh = epilogue.activation == QOPS_HARDTANH && !epilogue.has_slope;
  low_ = code_of(hardtanh ? epilogue.alpha : epilogue.activation == QOPS_RELU ? 0 : -INFINITY);
  high_ = code_of(hardtanh ? epilogue.beta : INFINITY);
}

bool CodeWriter::take(float* tables, int64_t length) const {
  const qops_epilogue& epilogue = product_.epilogue;
  const qops_activation kind = epilogue.activation;
  const bool sloped = kind != QOPS_NONE && kind != QOPS_RELU;
  // The activations that `write` has code for. Any other takes the general epilogue.
  constexpr qops_activation kSupported[] = {QOPS_NONE,       QOPS_RELU,  QOPS_HARDTANH,
                                            QOPS_LEAKY_RELU, QOPS_PRELU, QOPS_HARDSWISH,
                                            QOPS_SILU,       QOPS_GELU,  QOPS_GELU_TANH};
  const bool is_supported = std::count(std::begin(kSupported), std::end(kSupported), kind);
  // The overflow check below assumes that a clamp never increases a magnitude, which is true only
  // if its bounds include 0.
  const bool is_bounded = kind == QOPS_HARDTANH && epilogue.has_slope;
  if (is_bounded && (epilogue.alpha > 0 || epilogue.beta < 0)) return false;
  if (!is_supported || !holds_bytes(product_.out) || !holds_bytes(epilogue.residual)) return false;
  if (product_.tail_length || uint32_t(zero_) > 0xff) return false;
  if (!(inverse_scale_ > 1e-20f && inverse_scale_ < 1e20f)) return false;

  // Bound each channel's values from the largest possible sum. A NaN fails the comparisons too.
  const float largest_sum = (is_wide(product_.x) ? 65535 : 255) * 255.0f * float(product_.depth());
  const auto largest_residual = float(255 + std::abs(zero_point(epilogue.residual)));
  Ints safe = splat(-1);
  for (int64_t i = 0; i < length; i += kLanes) {
    const auto magnitude = [&](Table table) {
      const Floats v = load<Floats>(tables + table * length + i);
      return max(-v, v);
    };
    Floats largest = magnitude(kScales) * largest_sum + magnitude(kBiases);
    largest = (largest + magnitude(kResidualScales) * largest_residual) * inverse_scale_;
    safe &= (sloped ? largest * (1.0f + magnitude(kSlopes)) : largest) < 2e9f;
    if (kind >= QOPS_GELU) safe &= magnitude(kSlopes) * inverse_scale_ * kGateError < 0.05f;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!safe[lane]) return false;
  }
  // `gate` (epilogue.h), for SiLU and GELU, takes real values times kGateUnit and ends in a
  // division. So for those, the slope table holds a divisor that applies both the slope and the
  // output scale.
  const float unit = (kind == QOPS_SILU ? kGateUnit<QOPS_SILU> : 1) / inverse_scale_;
  for (float* entry = tables; entry < tables + length; entry += kLanes) {
    for (const Table table : {kScales, kBiases, kResidualScales}) {
      const Floats steps = load<Floats>(entry + table * length) * inverse_scale_;
      store(entry + table * length, kind >= QOPS_SILU ? steps * unit : steps);
    }
    float* const slopes = entry + kSlopes * length;
    if (kind >= QOPS_SILU) store(slopes, unit / load<Floats>(slopes));
  }
  return true;
}

void CodeWriter::operator()(const SumRows& rows, RowPlace out, RowPlace residual) const {
  switch (product_.epilogue.activation) {
    case QOPS_LEAKY_RELU:
    case QOPS_PRELU:
      return write<QOPS_PRELU>(rows, out, residual);
    case QOPS_HARDSWISH:
      return write<QOPS_HARDSWISH>(rows, out, residual);
    case QOPS_SILU:
      return write<QOPS_SILU>(rows, out, residual);
    case QOPS_GELU:
      return write<QOPS_GELU>(rows, out, residual);
    case QOPS_GELU_TANH:
      return write<QOPS_GELU_TANH>(rows, out, residual);
    case QOPS_HARDTANH:
      if (product_.epilogue.has_slope) return write<QOPS_HARDTANH>(rows, out, residual);
      [[fallthrough]];
    default:
      return write<QOPS_NONE>(rows, out, residual);
  }
}

template <qops_activation kActivation, bool kResidual>
void CodeWriter::write(SumRows rows, RowPlace out, RowPlace residual) const {
  if constexpr (!kResidual) {
    if (residual.data) return write<kActivation, true>(rows, out, residual);
  }
  // Local copies can stay in registers, since the byte stores below cannot alias them.
  const int32_t zero = zero_;
  const Bytes low = Bytes{} + uint8_t(low_), high = Bytes{} + uint8_t(high_);
  const uint8_t flip = sign_flip(product_.out);
  const Dequantizer dequantize(product_.epilogue.residual);
  const Floats sixth = splat(1 / (6 * inverse_scale_));
  const float alpha = product_.epilogue.alpha * inverse_scale_,
              beta = product_.epilogue.beta * inverse_scale_;

  Floats values[kPanelVectors], divisors[kPanelVectors];
  const auto start = [&](int64_t row) __attribute__((always_inline)) {
    rows.read(values);
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      const auto entry = [&](Table t) { return load<Floats>(rows.entries(t) + v * kLanes); };
      Floats& x = values[v];
      if (kResidual) {
        const Ints codes = widen_bytes(residual.data + row * residual.stride + v * kLanes);
        x = multiply_add(dequantize.steps(codes), entry(kResidualScales), x);
      }
      if (kActivation == QOPS_PRELU) x = x < 0.0f ? x * entry(kSlopes) : x;
      if (kActivation == QOPS_HARDTANH) x = clamp(x, alpha, beta) * entry(kSlopes);
      if (kActivation == QOPS_HARDSWISH) {
        x = x * entry(kSlopes) * clamp(multiply_add(x, sixth, splat(0.5f)), 0, 1);
      }
      if (kActivation >= QOPS_SILU) gate<kActivation>(x, divisors[v] = entry(kSlopes));
    }
    rows.advance();
  };
  const auto codes_in_hand = [&]() __attribute__((always_inline)) {
    Ints rounded[kPanelVectors];
    for_each_vector<kPanelVectors>([&](int v) {
      rounded[v] =
          round_steps(kActivation >= QOPS_SILU ? values[v] / divisors[v] : values[v], zero);
    });
    return min(max(saturate(rounded), low), high) ^ flip;
  };
  // Each row is one long dependency chain, so the loop is software-pipelined: it starts the next
  // row before it stores the current one.
  if (!rows.count) return;
  start(0);
  for (int64_t row = 1; row < rows.count; ++row, out.data += out.stride) {
    const Bytes codes = codes_in_hand();
    start(row);
    store(out.data, codes);
  }
  store(out.data, codes_in_hand());
}

}  // namespace qops::QOPS_ISA::products
