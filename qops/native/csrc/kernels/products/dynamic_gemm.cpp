// A GEMM with dynamic quantization: the float input (`args.factor`) is quantized into `args.x` from
// its range at run time, either as a whole or per row ("token"), and then multiplied by `gemm`.
#include <mutex>
#include <tuple>

#include "float_row.h"
#include "parallel.h"
#include "product.h"

namespace qops::QOPS_BASE_ISA {
void finish_tokens(const Context& context, const Args& args, const qops_tensor& sums);
}

namespace qops::QOPS_ISA {

void gemm(const Context& context, const Args& args);

using namespace products;

namespace {

constexpr int64_t kGrainFloats = 1 << 16;

// Divides the rows of `x` among the threads, and calls `body(visit_rows)` for each share.
// `visit_rows(visit)` then calls `visit(row, place)`, where `place` is the row's offset in a dense
// copy of `x`. Rows with no gap between them are visited as one.
template <typename Body>
void share_rows(const Context& context, const qops_tensor& x, const Body& body) {
  const int64_t depth = x.sizes[2], stride = x.strides[2];
  parallel_for(context, x.sizes[1], ceil_div(kGrainFloats, depth), [&](int64_t begin, int64_t end) {
    body([&](const auto& visit) {
      const int64_t joined = x.strides[1] == depth * stride ? end - begin : 1;
      for (int64_t m = begin; m < end; m += joined) {
        const auto* first = reinterpret_cast<const float*>(address(x, 0, m, 0));
        visit(FloatRow{first, joined * depth, stride}, m * depth);
      }
    });
  });
}

Range range_of(const Context& context, const qops_tensor& x) {
  Range whole;
  std::mutex mutex;
  share_rows(context, x, [&](const auto& visit_rows) {
    Range part;
    visit_rows([&](FloatRow row, int64_t) { part.add(row); });
    const std::lock_guard lock(mutex);
    whole.add(part);
  });
  return whole;
}

// Sets the scale and zero point of `codes` to cover `range`. A non-finite range gives a NaN scale.
void choose_parameters(const Args& args, const Range& range, qops_tensor& codes) {
  const float qmin = float(codes.qmin), qmax = float(codes.qmax), low = range.low();
  float scale =
      args.symmetric ? range.reach() / ((qmax - qmin) / 2) : (range.high() - low) / (qmax - qmin);
  scale = std::isfinite(scale) ? std::max(scale, args.eps) : NAN;
  codes.scale.value = scale;
  codes.zero_point.value = args.symmetric || std::isnan(scale)
                               ? 0x80 - sign_flip(codes)
                               : std::clamp(qmin - std::nearbyint(low / scale), qmin, qmax);
}

void round_row(const Quantizer quantize, FloatRow row, uint8_t* target) {
  row.each([=](int64_t i, Floats values) {
    uint8_t last[kLanes];
    const bool whole = i + kLanes <= row.length;
    narrow_to_bytes(whole ? target + i : last, quantize(values));
    if (!whole) std::memcpy(target + i, last, row.length - i);
  });
}

// Quantizes one row with its own parameters, in float64 as PyTorch does. Returns the scale, and the
// zero point minus `qmin`.
std::pair<float, float> round_token(const Args& args, FloatRow row, uint8_t* target) {
  constexpr double kOnesPlace = 0x1.8p52;
  Range range;
  range.add(row);
  const float qmin = float(args.x.qmin), qmax = float(args.x.qmax);
  const float scale = std::max((range.high() - range.low()) / (qmax - qmin), args.eps);
  if (!std::isfinite(scale)) return std::memset(target, 0, row.length), std::pair(NAN, 0);
  const float low = range.low() / scale, high = range.high() / scale;
  const float exact = (qmin + low) + (qmax + high) > 0 ? qmin - low : qmax - high;
  const double zero = std::nearbyint(std::clamp(exact, qmin, qmax)), inverse = 1.0 / scale;
  const int32_t least = args.x.qmin, most = args.x.qmax;
  for (int64_t i = 0; i < row.length; ++i) {
    const double code = (row.data[i * row.stride] * inverse + zero + kOnesPlace) - kOnesPlace;
    target[i] = uint8_t(std::min(std::max(int32_t(code), least), most));
  }
  return {scale, float(zero) - qmin};
}

// Per-token quantization of a few rows. The kernel for so few makes a pass over the weights for
// each row anyway, so each row is a separate GEMM with its own scale and zero point.
static void multiply_each_token(const Context& context, const Args& args) {
  const qops_tensor& x = args.factor;
  for (int64_t row = 0; row < x.sizes[1]; ++row) {
    Args product = args;
    for (qops_tensor* t : {&product.x, &product.out, &product.epilogue.residual}) {
      if (t->data) t->data = address(*t, 0, row, 0);
      t->sizes[1] = 1;
    }
    if (context.purpose == Purpose::kRun) {
      const FloatRow floats{reinterpret_cast<float*>(address(x, 0, row, 0)), x.sizes[2],
                            x.strides[2]};
      const auto [scale, zero] = round_token(args, floats, address(product.x, 0, 0, 0));
      product.x.scale.value = scale, product.x.zero_point.value = zero + float(args.x.qmin);
    }
    gemm(context, product);
  }
}

// Per-token quantization of many rows. A GEMM has only one zero point, so it runs with `qmin` for
// all rows, and an extra row of ones yields the sum of each channel's weights. `finish_tokens` uses
// those sums to correct each row for its true zero point. `args.slope` holds the raw results, with
// each row's scale and zero point after them.
static void multiply_tokens(const Context& context, const Args& args) {
  const qops_tensor& x = args.factor;
  const int64_t m = x.sizes[1], k = x.sizes[2], n = args.out.sizes[2];
  Args product = args;
  product.x.zero_point.value = args.x.qmin;
  product.bias = {}, product.epilogue = {};
  product.out = args.slope, product.out.sizes[2] = n;
  if (context.purpose != Purpose::kRun) return gemm(context, product);
  parallel_for(context, m, ceil_div(kGrainFloats, k), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const FloatRow floats{reinterpret_cast<const float*>(address(x, 0, row, 0)), k, x.strides[2]};
      auto* const kept = reinterpret_cast<float*>(address(args.slope, 0, row, n));
      std::tie(kept[0], kept[1]) = round_token(args, floats, address(args.x, 0, row, 0));
    }
  });
  std::memset(address(args.x, 0, m, 0), args.x.qmin + 1, k);
  gemm(context, product);
  QOPS_BASE_ISA::finish_tokens(context, args, product.out);
}

}  // namespace

void dynamic_gemm(const Context& context, const Args& args) {
  if (args.per_row) {
    return (args.factor.sizes[1] <= kFewRows ? multiply_each_token : multiply_tokens)(context,
                                                                                      args);
  }
  if (context.purpose != Purpose::kRun) return gemm(context, args);
  const qops_tensor& x = args.factor;
  Args product = args;
  qops_tensor& codes = product.x;
  auto* const bytes = static_cast<uint8_t*>(codes.data);
  choose_parameters(args, range_of(context, x), codes);
  const Quantizer quantize(codes);
  share_rows(context, x, [&](const auto& visit_rows) {
    visit_rows([&](FloatRow row, int64_t place) { round_row(quantize, row, &bytes[place]); });
  });
  gemm(context, product);
}

}  // namespace qops::QOPS_ISA
