// Convolution as one dot product a result.
#include <vector>

#include "epilogue.h"
#include "parallel.h"
#include "requantize.h"

namespace qops::QOPS_ISA {

void conv2d(const qops_context& context, const qops_conv2d_args& args) {
  const qops_tensor &x = args.x, &w = args.weight, &out = args.out, &res = args.epilogue.residual;
  const qops_window& win = args.window;
  const int64_t r = args.shuffle, channels = w.sizes[0], per_group = channels / args.groups;
  const int64_t height = out.sizes[2] / r, width = out.sizes[3] / r;
  const int64_t depth = w.sizes[1] * w.sizes[2] * w.sizes[3];
  const auto each_tap = [&](auto visit) {
    int64_t k = 0;
    for (int64_t i = 0; i < w.sizes[2]; ++i)
      for (int64_t j = 0; j < w.sizes[3]; ++j)
        for (int64_t c = 0; c < w.sizes[1]; ++c) visit(k++, c, i, j);
  };
  std::vector<int16_t> weights(channels * depth);
  std::vector<float> scales(channels), biases(channels), slopes(channels);
  for (int64_t o = 0; o < channels; ++o) {
    const int32_t zero = zero_point(w, o) + sign_flip(w);
    each_tap([&](int64_t k, int64_t c, int64_t i, int64_t j) {
      weights[o * depth + k] = (*address(w, o, c, i, j) ^ sign_flip(w)) - zero;
    });
    scales[o] = float(element(x.scale) * element(w.scale, o));
    biases[o] = float(element(args.bias, o));
    slopes[o] = float(element(args.epilogue.slope, o));
  }
  const int32_t zero = zero_point(x) + sign_flip(x);
  const Quantizer quantize(out);
  const Dequantizer dequantize(res);
  parallel_for(context, out.sizes[0] * height * width, 64, [&](int64_t begin, int64_t end) {
    std::vector<int16_t> patch(depth * args.groups);
    for (int64_t p = begin; p < end; ++p) {
      const int64_t n = p / (height * width), oy = p / width % height, ox = p % width;
      for (int64_t g = 0; g < args.groups; ++g) {
        each_tap([&](int64_t k, int64_t c, int64_t i, int64_t j) {
          const int64_t iy = oy * win.stride[0] + i * win.dilation[0] - win.padding[0];
          const int64_t ix = ox * win.stride[1] + j * win.dilation[1] - win.padding[1];
          const bool inside = iy >= 0 && iy < x.sizes[2] && ix >= 0 && ix < x.sizes[3];
          patch[g * depth + k] =
              inside ? (*address(x, n, g * w.sizes[1] + c, iy, ix) ^ sign_flip(x)) - zero : 0;
        });
      }
      const auto place = [&](const qops_tensor& t, int64_t o) {
        return address(t, n, o / (r * r), oy * r + o / r % r, ox * r + o % r);
      };
      for (int64_t first = 0; first < channels; first += kLanes) {
        const int lanes = int(std::min<int64_t>(kLanes, channels - first));
        Floats values{}, slope{}, added{};
        Ints bytes{};
        for (int lane = 0; lane < lanes; ++lane) {
          const int64_t o = first + lane;
          const int16_t *a = &patch[o / per_group * depth], *b = &weights[o * depth];
          int32_t sum = 0;
          for (int64_t k = 0; k < depth; ++k) sum += a[k] * b[k];
          values[lane] = (float(sum) * scales[o] + biases[o]) * args.epilogue.gain;
          slope[lane] = slopes[o];
          if (res.data && is_float(res)) added[lane] = load<float>(place(res, o));
          if (res.data && !is_float(res)) bytes[lane] = *place(res, o);
        }
        if (res.data) values += is_float(res) ? added : dequantize(bytes);
        values = activate(args.epilogue, values, slope);
        const Ints codes = quantize(values);
        for (int lane = 0; lane < lanes; ++lane) {
          if (is_float(out)) {
            store<float>(place(out, first + lane), values[lane]);
          } else {
            *place(out, first + lane) = uint8_t(codes[lane]);
          }
        }
      }
    }
  });
}

}  // namespace qops::QOPS_ISA
