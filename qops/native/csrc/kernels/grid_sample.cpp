// grid_sample, computed on strips of an output row. A strip's source pixels and interpolation
// weights are found once, and then serve all of its channels.
#include "block_copy.h"
#include "epilogue_writer.h"
#include "image.h"
#include "parallel.h"

namespace qops::QOPS_ISA {
namespace {

// The source pixels that one output pixel interpolates, as offsets in elements, with their weights.
// Pixels outside the image are left out.
struct Taps {
  int64_t offsets[4];
  float weights[4];
  int count;
  float start;  // The sum's initial value: 0, or NaN where the position is not finite.
};

// Converts a normalized coordinate (-1 to 1) to pixels, and applies the padding mode.
float position_of(float coordinate, int64_t size, const Args& a) {
  const float last = float(size - 1), low = a.align_corners ? 0 : -0.5f, span = last - 2 * low;
  // A double holds the product exactly, so this rounds once, as eager's fused multiply-add does.
  float position = float(double(coordinate + 1) * double(span / 2) + double(low));
  if (a.grid_padding == QOPS_REFLECTION) {
    const float rest = std::fmod(std::abs(position - low), 2 * span);
    position = std::min(rest, 2 * span - rest) + low;
  }
  if (a.grid_padding == QOPS_ZEROS) return position;
  return position > 0 ? std::min(position, last) : 0;  // NaN becomes 0.
}

Taps taps_at(const float* point, const Args& a) {
  const int64_t *sizes = a.x.sizes, *strides = a.x.strides;
  const float across = position_of(point[0], sizes[3], a);
  const float down = position_of(point[a.factor.strides[3]], sizes[2], a);
  Taps taps{};
  const auto add = [&](float row, float column, float weight) {
    if (!(row >= 0 && row < float(sizes[2]) && column >= 0 && column < float(sizes[3]))) return;
    taps.offsets[taps.count] = int64_t(row) * strides[2] + int64_t(column) * strides[3];
    taps.weights[taps.count++] = weight;
  };
  if (a.mode == QOPS_NEAREST) return add(std::nearbyint(down), std::nearbyint(across), 1), taps;
  const float top = std::floor(down), left = std::floor(across);
  const float lower = down - top, right = across - left;
  add(top, left, (1 - lower) * (1 - right)), add(top, left + 1, (1 - lower) * right);
  add(top + 1, left, lower * (1 - right)), add(top + 1, left + 1, lower * right);
  taps.start = lower * right * 0;  // NaN if the position is infinite or NaN, and otherwise 0.
  return taps;
}

// Writes `depth` channels for each of `width` pixels, in units of the scale of `x`.
template <typename Element>
void blend(const qops_tensor& x, const uint8_t* first, const Taps* taps, int64_t width,
           int64_t depth, float* values) {
  const auto* source = reinterpret_cast<const Element*>(first);
  const float zero = is_float(x) ? 0 : float(zero_point(x));
  const Dequantizer dequantize(x);
  const auto vector_at = [&](const Element* at) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(at);
    if constexpr (sizeof(Element) == 4) return load<Floats>(at);
    if constexpr (sizeof(Element) == 2) return dequantize.wide_steps(bytes);
    return dequantize.steps(widen_bytes(bytes));
  };
  const int64_t step = x.strides[1];
  for (const Taps* t = taps; t < taps + width; ++t, values += depth) {
    if (step == 1 && depth >= kLanes) {
      for (int64_t next = 0; next < depth; next += kLanes) {
        const int64_t c = std::min(next, depth - kLanes);  // The last vector moves back to fit.
        Floats sum = splat(t->start);
        for (int k = 0; k < t->count; ++k) {
          sum = multiply_add(vector_at(source + t->offsets[k] + c), splat(t->weights[k]), sum);
        }
        store(values + c, sum);
      }
      continue;
    }
    for (int64_t c = 0; c < depth; ++c) {
      float sum = t->start;
      for (int k = 0; k < t->count; ++k) {
        sum += (float(source[t->offsets[k] + c * step]) - zero) * t->weights[k];
      }
      values[c] = sum;
    }
  }
}

void sample_strips(const Args& a, const Split& strips, int64_t depth, int64_t begin, int64_t end) {
  const qops_tensor &x = a.x, &out = a.out, &residual = a.epilogue.residual;
  const int64_t width = strips.length, length = width * depth, room = round_up(length, 64);
  const auto blend_of_type = is_float(x)            ? blend<float>
                             : is_wide(x)           ? blend<int16_t>
                             : x.dtype == QOPS_INT8 ? blend<int8_t>
                                                    : blend<uint8_t>;
  // With no bound on the values, the writer rounds as eager does, and keeps NaN.
  const EpilogueWriter finish(Reader(x).scale, INFINITY, a.epilogue, out);
  Stage out_row, residual_row;
  out_row.plan(Stage::kWrite, row_axes(out, depth, width), 2, element_size(out));
  if (residual.data) {
    residual_row.plan(Stage::kRead, row_axes(residual, depth, width), 2, element_size(residual));
  }
  Taps* taps = scratch<Taps>(width);
  float *values = scratch<float>(2 * room), *slopes = values + room;
  std::fill_n(values, 2 * room, 0.0f);
  int64_t slopes_channel = -1;

  for (int64_t task = begin; task < end; ++task) {
    const int64_t rows = task / strips.count, column = strips.start(task % strips.count);
    const int64_t image = rows / out.sizes[2], row = rows % out.sizes[2];
    for (int64_t i = 0; i < width; ++i) {
      const uint8_t* point = address(a.factor, image, row, column + i);
      taps[i] = taps_at(reinterpret_cast<const float*>(point), a);
    }
    for (int64_t channel = 0; channel < out.sizes[1]; channel += depth) {
      blend_of_type(x, address(x, image, channel, 0), taps, width, depth, values);
      for (int64_t i = 0; a.epilogue.has_slope && slopes_channel != channel && i < length; ++i) {
        slopes[i] = float(element(a.epilogue.slope, channel + i % depth));
      }
      slopes_channel = channel;
      uint8_t* target = address(out, image, channel, row, column);
      Destination to{out_row.open(target), nullptr, a.epilogue.has_slope ? slopes : nullptr};
      if (residual.data) {
        to.residual = residual_row.read(address(residual, image, channel, row, column));
      }
      finish(length, to, [=](int64_t i) { return Quad::at(values, i); });
      out_row.write(target);
    }
  }
}

}  // namespace

void grid_sample(const Context& context, const Args& a) {
  const int64_t* sizes = a.out.sizes;
  const int64_t depth = is_channels_last(a.out) ? sizes[1] : 1;
  // A strip's taps and values should stay in L1 cache.
  const Split strips(sizes[3], std::min<int64_t>(256, 4096 / depth));
  const int64_t grain = kGrainElements / 8 / (strips.length * sizes[1]);
  parallel_for(context, sizes[0] * sizes[2] * strips.count, grain,
               [&](int64_t begin, int64_t end) { sample_strips(a, strips, depth, begin, end); });
}

}  // namespace qops::QOPS_ISA
