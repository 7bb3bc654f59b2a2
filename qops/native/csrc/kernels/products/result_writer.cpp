#include "result_writer.h"

#include <cmath>

#include "epilogue.h"
#include "scratch.h"
#include "strided_copy.h"

namespace qops::QOPS_ISA::products {
namespace {

// Steps within int32 to codes that may be far out of range.
QOPS_INLINE Ints round_steps(Floats steps, int32_t zero) {
  return round_to_ints(kLanes > 4 ? steps : clamp(steps, -256, 256)) + zero;
}

bool rows_join_in(const qops_tensor& t) {
  return !t.data || t.sizes[2] == 1 || t.strides[2] == t.strides[3] * t.sizes[3];
}

}  // namespace

ResultWriter::ResultWriter(const Product& product, const Panels& panels)
    : product_(product), panels_(panels) {
  const qops_epilogue& epilogue = product.epilogue;
  const qops_tensor& out = product.out;
  rows_join_ = product.shuffle == 1 && rows_join_in(out) && rows_join_in(epilogue.residual);
  x_scale_ = float(element(product.x.scale));
  inverse_scale_ = float(1.0 / element(out.scale));
  out_zero_ = unsigned_zero(out);

  // An activation that only clamps narrows the range of the codes instead.
  const Quantizer quantize(out);
  const auto code_of = [&](float value) { return quantize(splat(value))[0] + sign_flip(out); };
  const bool hardtanh = epilogue.activation == QOPS_HARDTANH && !epilogue.has_slope;
  low_ = code_of(hardtanh ? epilogue.alpha : epilogue.activation == QOPS_RELU ? 0 : -INFINITY);
  high_ = code_of(hardtanh ? epilogue.beta : INFINITY);

  columns_ = scratch<Columns*>(panels.count());
  std::fill_n(columns_, panels.count(), nullptr);
  unused_ = scratch<Columns>(panels.count());
}

const ResultWriter::Columns& ResultWriter::columns_of(int64_t index) const {
  if (!columns_[index]) {
    (columns_[index] = unused_++)->panel = panels_[index];
    prepare(*columns_[index]);
  }
  return *columns_[index];
}

void ResultWriter::prepare(Columns& columns) const {
  const qops_epilogue& epilogue = product_.epilogue;
  const Panel panel = columns.panel;
  columns.fold = kPanel / panel.pitch;
  const auto read = [&](const qops_vector& vector, float factor, Floats* target) {
    float lanes[kPanel] = {};
    if (panels_.phases() == 1) {
      read_elements(vector, panel.first, panel.width, lanes);
    } else {
      for (int i = 0; i < panel.width; ++i) {
        lanes[i] = float(element(vector, panels_.channel(panel.first + i)));
      }
    }
    for (int i = panel.pitch; i < kPanel; ++i) lanes[i] = lanes[i - panel.pitch];
    for (int v = 0; v < kPanelVectors; ++v) target[v] = load<Floats>(lanes + v * kLanes) * factor;
  };
  read(product_.weight.scale, x_scale_ * epilogue.gain, columns.scale);
  read(product_.bias, epilogue.gain, columns.bias);
  if (epilogue.has_slope) {
    read(epilogue.slope, 1, columns.slope);
  } else {
    const float slope = epilogue.activation == QOPS_LEAKY_RELU ? epilogue.alpha : 1;
    std::fill_n(columns.slope, kPanelVectors, splat(slope));
  }
  list_runs(product_.out, panel, columns.out);
  if (epilogue.residual.data) {
    const qops_vector& scale = epilogue.residual.scale;
    read(scale, scale.data ? float(scale.value) : 1, columns.residual_scale);
    list_runs(epilogue.residual, panel, columns.residual);
  } else {
    std::fill_n(columns.residual_scale, kPanelVectors, Floats{});
  }
  columns.in_steps = divide_into_steps(columns);
}

// The common epilogues commute with a positive scale, so they can work in the result's steps. That
// code has no time for NaN or overflow, so it is used only where neither can arise.
bool ResultWriter::divide_into_steps(Columns& columns) const {
  const qops_epilogue& epilogue = product_.epilogue;
  const bool sloped = epilogue.activation != QOPS_NONE && epilogue.activation != QOPS_RELU;
  const bool commutes = epilogue.activation != QOPS_SIGMOID &&
                        epilogue.activation != QOPS_HARDSIGMOID && epilogue.activation != QOPS_TANH;
  // Bounds that hold 0 make no value larger.
  const bool is_bounded = epilogue.activation == QOPS_HARDTANH && epilogue.has_slope;
  if (is_bounded && (epilogue.alpha > 0 || epilogue.beta < 0)) return false;
  if (!commutes || !holds_bytes(product_.out) || !holds_bytes(epilogue.residual)) return false;
  if (!(inverse_scale_ > 1e-20f && inverse_scale_ < 1e20f) || uint32_t(out_zero_) > 0xff)
    return false;

  const auto magnitude = [](Floats v) { return max(-v, v); };
  const float largest_sum = 255.0f * 255.0f * float(product_.depth());
  const auto largest_residual = float(255 + std::abs(zero_point(epilogue.residual)));
  Ints safe = splat(-1);
  for (int v = 0; v < kPanelVectors; ++v) {
    Floats largest = magnitude(columns.scale[v]) * largest_sum + magnitude(columns.bias[v]);
    largest = (largest + magnitude(columns.residual_scale[v]) * largest_residual) * inverse_scale_;
    safe &= (sloped ? largest * (1.0f + magnitude(columns.slope[v])) : largest) < 2e9f;
    if (epilogue.activation >= QOPS_GELU) {
      safe &= magnitude(columns.slope[v]) * inverse_scale_ * kGateError < 0.05f;
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!safe[lane]) return false;
  }
  for (Floats& scale : columns.scale) scale *= inverse_scale_;
  for (Floats& bias : columns.bias) bias *= inverse_scale_;
  for (Floats& scale : columns.residual_scale) scale *= inverse_scale_;
  return true;
}

ResultWriter::Run ResultWriter::run_at(const qops_tensor& t, int64_t slot) const {
  const int64_t r = product_.shuffle, channels = product_.out.sizes[1];
  if (r == 1) return {slot * t.strides[1] * element_size(t), t.strides[1] == 1 ? kPanel : 1};
  const int64_t channel = panels_.channel(slot);
  const int64_t c = channel / (r * r), i = channel / r % r, j = channel % r;
  int64_t length = 1;
  if (panels_.phases() == 1) {
    if (t.strides[3] == 1) length = r - j;
  } else if (t.strides[1] == 1) {
    length = (t.strides[3] == channels ? r - j : 1) * channels - c;
  }
  return {(c * t.strides[1] + i * t.strides[2] + j * t.strides[3]) * element_size(t), length};
}

// Without a shuffle the first run says it all, since the others are evenly spaced.
void ResultWriter::list_runs(const qops_tensor& t, Panel panel, Run* runs) const {
  for (int64_t lane = 0; lane < (product_.shuffle == 1 ? 1 : panel.width); lane += runs++->length) {
    *runs = run_at(t, panel.first + lane);
    runs->length = std::min(runs->length, panel.width - lane);
  }
}

uint8_t* ResultWriter::pixel_address(const qops_tensor& t, Pixel pixel) const {
  return address(t, pixel.image, 0, pixel.y * product_.shuffle, pixel.x * product_.shuffle);
}

int64_t ResultWriter::pixel_stride(const qops_tensor& t) const {
  return t.strides[3] * product_.shuffle * element_size(t);
}

// Whether a row of lanes is contiguous in the tensor. If not, it goes through a buffer.
bool ResultWriter::is_direct(const qops_tensor& t, const Columns& columns, Run run) const {
  const Panel panel = columns.panel;
  const bool dense = panel.width == panel.pitch && pixel_stride(t) == panel.width * element_size(t);
  return run.length >= panel.width && (columns.fold == 1 || dense);
}

// Copies between a tensor and a buffer that is laid out as the sums are.
template <bool kScatter>
void ResultWriter::move(const qops_tensor& t, Panel panel, const Run* run, Pixel start,
                        int64_t count, uint8_t* buffer) const {
  const int64_t size = element_size(t);
  const int64_t runs = product_.shuffle == 1 && run->length == 1 ? panel.width : 1;
  uint8_t* const pixel = pixel_address(t, start);
  for (int64_t lane = 0; lane < panel.width; lane += runs * run++->length) {
    const Strided tensor{pixel + run->offset, pixel_stride(t), t.strides[1] * size};
    const Strided lanes{buffer + lane * size, panel.pitch * size, size};
    strided_copy(kScatter ? tensor : lanes, kScatter ? lanes : tensor, count, runs,
                 run->length * size);
  }
}

void ResultWriter::operator()(int64_t index, const uint32_t* sums, Pixel start,
                              int64_t count) const {
  const Columns& columns = columns_of(index);
  const Panel panel = columns.panel;
  const qops_tensor &out = product_.out, &residual = product_.epilogue.residual;
  alignas(64) uint8_t out_buffer[sizeof(Block)], residual_buffer[sizeof(Block)];

  // The address of the first row, and the stride from one pixel to the next.
  const auto place = [&](const qops_tensor& t, const Run* runs,
                         uint8_t* buffer) -> std::pair<uint8_t*, int64_t> {
    if (!t.data) return {nullptr, 0};
    if (is_direct(t, columns, *runs))
      return {pixel_address(t, start) + runs->offset, pixel_stride(t)};
    return {buffer, panel.pitch * element_size(t)};
  };
  const auto [target, out_stride] = place(out, columns.out, out_buffer);
  const auto [added, residual_stride] = place(residual, columns.residual, residual_buffer);
  if (added == residual_buffer)
    move<false>(residual, panel, columns.residual, start, count, residual_buffer);

  const int fold = columns.fold;
  const int64_t whole = uint32_t(count) / uint32_t(fold), done = whole * fold;
  finish_rows(columns, {sums, added, target, panel.pitch * fold, residual_stride * fold,
                        out_stride * fold, whole, fold == 1 ? panel.width : panel.pitch * fold});
  if (done < count) {
    finish_rows(columns, {sums + done * panel.pitch, added + done * residual_stride,
                          target + done * out_stride, 0, 0, 0, 1, int(count - done) * panel.pitch});
  }
  if (target == out_buffer) move<true>(out, panel, columns.out, start, count, out_buffer);
}

void ResultWriter::prefetch(int64_t index, Pixel start, int64_t count) const {
  const Columns& columns = columns_of(index);
  const auto fetch = [&](const qops_tensor& t, const Run* run) {
    if (!t.data || run->length < columns.panel.width) return;
    const uint8_t* first = pixel_address(t, start) + run->offset;
    const int64_t stride = pixel_stride(t), step = std::max<int64_t>(stride, 64);
    for (int64_t at = 0; at < count * stride; at += step) __builtin_prefetch(first + at);
  };
  fetch(product_.out, columns.out);
  fetch(product_.epilogue.residual, columns.residual);
}

void ResultWriter::finish_rows(const Columns& columns, const Rows& rows) const {
  if (!columns.in_steps) {
    static_assert(kPanelVectors == 4);
    if (rows.lanes > 3 * kLanes) return finish_values<4>(columns, rows);
    if (rows.lanes > 2 * kLanes) return finish_values<3>(columns, rows);
    return rows.lanes > kLanes ? finish_values<2>(columns, rows) : finish_values<1>(columns, rows);
  }
  switch (product_.epilogue.activation) {
    case QOPS_LEAKY_RELU:
    case QOPS_PRELU:
      return finish_steps<QOPS_PRELU>(columns, rows);
    case QOPS_HARDSWISH:
      return finish_steps<QOPS_HARDSWISH>(columns, rows);
    case QOPS_SILU:
      return finish_steps<QOPS_SILU>(columns, rows);
    case QOPS_GELU:
      return finish_steps<QOPS_GELU>(columns, rows);
    case QOPS_GELU_TANH:
      return finish_steps<QOPS_GELU_TANH>(columns, rows);
    case QOPS_HARDTANH:
      if (product_.epilogue.has_slope) return finish_steps<QOPS_HARDTANH>(columns, rows);
      [[fallthrough]];
    default:
      return finish_steps<QOPS_NONE>(columns, rows);
  }
}

template <qops_activation kActivation, bool kResidual>
void ResultWriter::finish_steps(const Columns& table, Rows rows) const {
  if constexpr (!kResidual) {
    if (rows.residual) return finish_steps<kActivation, true>(table, rows);
  }
  // Copies, which the stores below cannot alias, stay in registers.
  Floats scale[kPanelVectors], bias[kPanelVectors], slope[kPanelVectors];
  Floats residual_scale[kPanelVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kPanelVectors; ++v) {
    scale[v] = table.scale[v], bias[v] = table.bias[v], slope[v] = table.slope[v];
    residual_scale[v] = table.residual_scale[v];
    if (kActivation < QOPS_SILU) continue;
    const float unit = kGateUnit<kActivation> / inverse_scale_;
    scale[v] *= unit, bias[v] *= unit, residual_scale[v] *= unit, slope[v] = unit / slope[v];
  }
  const int32_t zero = out_zero_;
  const Bytes low = Bytes{} + uint8_t(low_), high = Bytes{} + uint8_t(high_);
  const uint8_t flip = sign_flip(product_.out);
  const Dequantizer dequantize(product_.epilogue.residual);
  const Floats sixth = splat(1 / (6 * inverse_scale_));
  const float alpha = product_.epilogue.alpha * inverse_scale_,
              beta = product_.epilogue.beta * inverse_scale_;
  const auto [first_sums, first_residual, first_out, sums_stride, residual_stride, out_stride,
              count, lanes] = rows;

  for (int64_t row = 0; row < count; ++row) {
    const uint32_t* sums = first_sums + row * sums_stride;
    const uint8_t* residual = first_residual + row * residual_stride;
    uint8_t partial[kPanel];
    if (kResidual && lanes < kPanel) {
      store(partial, load_first(residual, lanes));
      residual = partial;
    }
    Ints rounded[kPanelVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats x = multiply_add(to_floats(load<Ints>(sums + v * kLanes)), scale[v], bias[v]);
      if (kResidual) {
        x = multiply_add(dequantize.steps(widen_bytes(residual + v * kLanes)), residual_scale[v],
                         x);
      }
      if (kActivation == QOPS_PRELU) x = x < 0.0f ? x * slope[v] : x;
      if (kActivation == QOPS_HARDTANH) x = clamp(x, alpha, beta) * slope[v];
      if (kActivation == QOPS_HARDSWISH) {
        x = x * slope[v] * clamp(multiply_add(x, sixth, splat(0.5f)), 0, 1);
      }
      if (kActivation >= QOPS_SILU) x = gated<kActivation>(x, slope[v]);
      rounded[v] = round_steps(x, zero);
    }
    const Bytes codes = min(max(saturate(rounded), low), high) ^ flip;
    uint8_t* out = first_out + row * out_stride;
    lanes == kPanel ? store(out, codes) : store_first(out, codes, lanes);
  }
}

template <int kVectors>
void ResultWriter::finish_values(const Columns& columns, Rows rows) const {
  const qops_epilogue epilogue = product_.epilogue;
  const Quantizer quantize(product_.out);
  const Dequantizer dequantize(epilogue.residual);
  const bool float_out = is_float(product_.out), float_residual = is_float(epilogue.residual);
  const bool wide_out = is_wide(product_.out), wide_residual = is_wide(epilogue.residual);
  const uint8_t flip = sign_flip(product_.out);
  constexpr int kLast = kVectors - 1;
  const int last_bytes = 4 * (rows.lanes - kLast * kLanes);
  for (int64_t row = 0; row < rows.count; ++row) {
    const uint32_t* sums = rows.sums + row * rows.sums_stride;
    const uint8_t* residual = rows.residual + row * rows.residual_stride;
    uint8_t* out = rows.out + row * rows.out_stride;
    Floats x[kVectors];
    for_each_vector<kVectors>([&](int v) {
      const Floats sum = to_floats(load<Ints>(sums + v * kLanes));
      x[v] = multiply_add(sum, columns.scale[v], columns.bias[v]);
    });
    if (residual && float_residual) {
      for_each_vector<kVectors>([&](int v) {
        const uint8_t* added = residual + v * kVectorBytes;
        const bool is_whole = v < kLast || last_bytes == kVectorBytes;
        x[v] += is_whole ? load<Floats>(added) : Floats(load_first(added, last_bytes));
      });
    } else if (residual && wide_residual) {
      uint8_t codes[2 * kPanel] = {};
      std::memcpy(codes, residual, 2 * rows.lanes);
      for_each_vector<kVectors>([&](int v) {
        x[v] += dequantize.wide_steps(codes + 2 * v * kLanes) * columns.residual_scale[v];
      });
    } else if (residual) {
      uint8_t codes[kPanel];
      store(codes, load_first(residual, rows.lanes));
      for_each_vector<kVectors>([&](int v) {
        x[v] += dequantize.steps(widen_bytes(codes + v * kLanes)) * columns.residual_scale[v];
      });
    }
    activate(epilogue, x, [&](int v) { return columns.slope[v]; });
    if (float_out) {
      for_each_vector<kLast>([&](int v) { store(out + v * kVectorBytes, x[v]); });
      out += kLast * kVectorBytes;
      last_bytes == kVectorBytes ? store(out, x[kLast])
                                 : store_first(out, Bytes(x[kLast]), last_bytes);
    } else if (wide_out) {
      uint8_t codes[2 * kVectors * kLanes];
      for_each_vector<kVectors>(
          [&](int v) { narrow_to_shorts(codes + 2 * v * kLanes, quantize(x[v])); });
      std::memcpy(out, codes, 2 * rows.lanes);
    } else {
      Ints rounded[kPanelVectors] = {};
      for_each_vector<kVectors>([&](int v) { rounded[v] = quantize(x[v]) + int32_t{flip}; });
      const Bytes codes = saturate(rounded) ^ flip;
      rows.lanes == kPanel ? store(out, codes) : store_first(out, codes, rows.lanes);
    }
  }
}

}  // namespace qops::QOPS_ISA::products
