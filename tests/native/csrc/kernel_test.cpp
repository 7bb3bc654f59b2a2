// The kernels against scalar references, for targets that have no PyTorch.
// `kernel_test ISA GROUP...` runs those groups, or else all, and lists the kernels that they took.
// The ISA is taken on trust, since it may be emulated. "best" asks the processor.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "kernels.h"
#include "weight_cache.h"

namespace {

using qops::Args, qops::Kernel;
using Index = std::array<int64_t, 4>;

std::mt19937 generator;
int failures = 0, isa;
std::set<qops::Method> methods;

int between(int low, int high) { return low + int(generator() % unsigned(high - low + 1)); }
float uniform(float low, float high) { return low + (high - low) * float(between(0, 1000)) / 1000; }

template <typename T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[between(0, int(choices.size()) - 1)];
}

// Under, at and over one and two vectors.
int awkward_size() { return one_of({1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 47}); }
qops_dtype code_type() { return one_of({QOPS_INT8, QOPS_UINT8}); }
qops_dtype multiplied_type() { return one_of({QOPS_INT8, QOPS_UINT8, QOPS_INT16}); }
qops_dtype any_type() { return one_of({QOPS_INT8, QOPS_UINT8, QOPS_FLOAT32}); }

template <typename Body>
void for_each(const int64_t* sizes, const Body& body) {
  for (int64_t n = 0; n < sizes[0]; ++n)
    for (int64_t c = 0; c < sizes[1]; ++c)
      for (int64_t y = 0; y < sizes[2]; ++y)
        for (int64_t x = 0; x < sizes[3]; ++x) body(Index{n, c, y, x});
}

// Random values in a random layout, with guard bytes in its gaps and on both sides.
class Tensor : public qops_tensor {
 public:
  Tensor(Index shape, qops_dtype type, double step) : qops_tensor{} {
    dtype = type;
    int64_t stride = between(0, 7) ? 1 : 2;
    const bool gaps = !between(0, 3);
    for (int64_t dim : one_of({Index{3, 2, 1, 0}, Index{1, 3, 2, 0}})) {
      sizes[dim] = shape[dim];
      strides[dim] = stride;
      stride = stride * shape[dim] + (gaps ? between(0, 3) : 0);
    }
    bytes_.assign(stride * width() + 2 * kGuardBytes, kGuard);
    data = bytes_.data() + kGuardBytes;
    scale.value = is_float() ? 1 : step;
    if (is_wide()) {
      scale.value = step == 1 ? 1 : step / 256;
      zero_point.value = one_of({0, 128, -3968, 32767});
    } else if (!is_float()) {
      qmin = dtype == QOPS_INT8 ? -128 : 0, qmax = qmin + 255;
      zero_point.value = qmin + one_of({0, 100, 128, 131, 255});
    }
    for_each(sizes, [&](Index i) {
      const float real = uniform(-3, 3);
      const auto code = uint32_t(generator());
      std::memcpy(at(i), is_float() ? static_cast<const void*>(&real) : &code, width());
    });
  }
  Tensor(const Tensor&) = delete;

  bool is_float() const { return dtype == QOPS_FLOAT32; }

  bool is_wide() const { return dtype == QOPS_INT16; }

  float stored(Index i) const {
    if (is_wide()) return *reinterpret_cast<const int16_t*>(at(i));
    if (!is_float()) return dtype == QOPS_INT8 ? int8_t(*at(i)) : *at(i);
    float real;
    std::memcpy(&real, at(i), 4);
    return real;
  }

  float real(Index i) const { return (stored(i) - float(zero_point.value)) * float(scale.value); }

  bool holds_exactly(Index i, float real) const {
    if (is_float()) return stored(i) == real;
    const float code = std::nearbyint(real * float(1 / scale.value)) + float(zero_point.value);
    return stored(i) == std::clamp<float>(code, qmin, qmax);
  }

  bool holds_nearly(Index i, double real) const {
    if (is_float()) return std::abs(stored(i) - real) <= 1e-4 * std::max(std::abs(real), 1.0);
    const double code = std::clamp<double>(real / scale.value + zero_point.value, qmin, qmax);
    return std::abs(stored(i) - code) <= 0.6;
  }

  // Brings the codes closer to the middle of their range, by this many bits, or thrice if wide.
  void shrink(int bits) {
    const uint8_t flip = dtype == QOPS_UINT8 ? 0x80 : 0;
    for_each(sizes, [&](Index i) {
      if (is_wide()) return void(*reinterpret_cast<int16_t*>(at(i)) >>= 3 * bits);
      *at(i) = uint8_t(int8_t(*at(i) ^ flip) >> bits) ^ flip;
    });
  }

  // Overwrites the elements.
  bool guards_are_whole() {
    for_each(sizes, [&](Index i) { std::memset(at(i), kGuard, width()); });
    return std::all_of(bytes_.begin(), bytes_.end(), [](uint8_t byte) { return byte == kGuard; });
  }

 private:
  static constexpr int kGuardBytes = 128;
  static constexpr uint8_t kGuard = 0xa5;

  int width() const { return is_float() ? 4 : is_wide() ? 2 : 1; }

  uint8_t* at(Index i) const {
    int64_t offset = 0;
    for (int dim = 0; dim < 4; ++dim) offset += i[dim] * strides[dim];
    return static_cast<uint8_t*>(data) + offset * width();
  }

  std::vector<uint8_t> bytes_;
};

std::vector<float> floats(int64_t count, float low, float high) {
  std::vector<float> values(count);
  for (float& value : values) value = uniform(low, high);
  return values;
}

qops_vector vector_of(const std::vector<float>& values) {
  return {values.data(), 1, 0, QOPS_FLOAT32};
}

struct Epilogue : qops_epilogue {
  Epilogue(const Tensor& out, int64_t channels, bool identity)
      : qops_epilogue{{}, {}, QOPS_NONE, 1, 0.1f, 1.5f}, slopes(floats(channels, 0, 0.5f)) {
    if (identity) return;
    activation = qops_activation(between(QOPS_NONE, QOPS_TANH));
    gain = one_of({1.0f, 0.5f});
    if ((has_slope = activation == QOPS_PRELU)) slope = vector_of(slopes);
    if (between(0, 1)) return;
    const Index shape{out.sizes[0], out.sizes[1], out.sizes[2], out.sizes[3]};
    added = std::make_unique<Tensor>(shape, any_type(), 0.01);
    residual = *added;
  }

  double operator()(double x, Index i, int64_t channel) const {
    x = x * gain + (added ? added->real(i) : 0);
    const double sigmoid = 1 / (1 + std::exp(-x)), ramp = std::clamp(x / 6 + 0.5, 0.0, 1.0);
    const double in_the_enums_order[] = {
        x,
        std::max(x, 0.0),
        std::clamp<double>(x, alpha, beta),
        x > 0 ? x : x * alpha,
        x > 0 ? x : x * slopes[channel],
        sigmoid,
        ramp,
        x * ramp,
        x * sigmoid,
        x / 2 * (1 + std::erf(x / std::sqrt(2.0))),
        x / 2 * (1 + std::tanh(std::sqrt(2 / std::acos(-1.0)) * (x + 0.044715 * x * x * x))),
        std::tanh(x)};
    return in_the_enums_order[activation];
  }

  std::vector<float> slopes;
  std::unique_ptr<Tensor> added;
};

// Per-channel codes and a bias, scaled so that sums of `depth` products are near 1.
struct Weight : Tensor {
  Weight(Index shape, int64_t channels, int64_t depth)
      : Tensor(shape, QOPS_INT8, 1),
        scales(floats(channels, 0.003f / std::sqrt(depth), 0.006f / std::sqrt(depth))),
        biases(floats(channels, -1, 1)) {
    scale = vector_of(scales);
    zero_point.value = one_of({0, 0, 0, -7});
  }

  double real(Index i, int64_t channel) const {
    return (stored(i) - zero_point.value) * scales[channel];
  }

  std::vector<float> scales, biases;
  qops_weight_cache cache;
  uint64_t fingerprint = 0;
};

Args args_of(const Tensor& x, const Tensor& out, const qops_epilogue& epilogue = {},
             Weight* weight = nullptr) {
  Args args;
  args.x = x, args.out = out, args.epilogue = epilogue;
  if (weight) {
    args.weight = *weight, args.bias = vector_of(weight->biases), args.is_constant = between(0, 1);
    args.cache = &weight->cache, args.fingerprint = &weight->fingerprint;
  }
  return args;
}

void two_threads(void (*task)(void*, int32_t), void* argument, int32_t) {
  std::thread other(task, argument, 1);
  task(argument, 0);
  other.join();
}

template <typename Check>
bool passes(Kernel kernel, const Args& args, Tensor& out, const Check& is_right,
            qops::Method forced = qops::kAnyMethod) {
  qops::Method used = qops::kAnyMethod;
  qops::Context context{two_threads, between(1, 2)};
  context.forced = forced, context.used = &used;
  qops::launch(kernel, isa, context, args);
  methods.insert(used);
  bool right = true;
  for_each(out.sizes, [&](Index i) { right = right && is_right(i); });
  return right && out.guards_are_whole();
}

bool shuffles(bool inverse) {
  const int64_t r = one_of({1, 2, 2, 3, 4}), n = between(1, 2), c = one_of({1, 3, 4, 17});
  const int64_t h = between(1, 4), w = awkward_size();
  const Index deep{n, c * r * r, h, w}, wide{n, c, h * r, w * r};
  Tensor x(inverse ? wide : deep, code_type(), 0.3);
  Tensor out(inverse ? deep : wide, any_type(), one_of({0.3, 0.6, 0.37}));
  if (out.dtype == x.dtype && between(0, 1)) out.scale = x.scale, out.zero_point = x.zero_point;
  Args args = args_of(x, out);
  (inverse ? args.window.stride[0] : args.shuffle) = r;
  return passes(inverse ? Kernel::pixel_unshuffle : Kernel::pixel_shuffle, args, out, [&](Index i) {
    const auto [b, k, y, z] = i;
    const Index from = inverse ? Index{b, k / (r * r), y * r + k / r % r, z * r + k % r}
                               : Index{b, (k * r + y % r) * r + z % r, y / r, z / r};
    return out.holds_exactly(i, x.real(from));
  });
}

bool resizes(qops_resize_mode mode) {
  const Index shape{between(1, 2), one_of({1, 3, 16, 21}), between(1, 6), awkward_size()};
  const int factor = one_of({0, 0, 2, 3});
  const Index size{shape[0], shape[1], factor ? factor * shape[2] : between(1, 9),
                   factor ? factor * shape[3] : awkward_size()};
  Tensor x(shape, any_type(), 0.02), out(size, any_type(), one_of({0.02, 0.031}));
  const bool blends = mode == QOPS_BILINEAR, corners = blends && between(0, 1);
  const bool identity = between(0, 2);
  const Epilogue epilogue(out, size[1], identity);
  Args args = args_of(x, out, epilogue);
  args.mode = mode, args.align_corners = corners;
  for (int axis = 0; axis < 2; ++axis) {
    const float source = shape[2 + axis] - corners, target = size[2 + axis] - corners;
    args.steps[axis] = target ? source / target : 0;
  }
  return passes(Kernel::upsample, args, out, [&](Index i) {
    const float centre = mode == QOPS_NEAREST || corners ? 0 : 0.5f;
    float at[2];
    for (int axis = 0; axis < 2; ++axis) {
      const float position = (float(i[2 + axis]) + centre) * args.steps[axis];
      at[axis] = blends ? std::max(position - centre, 0.0f) : std::floor(position);
    }
    const auto pixel = [&](int down, int right) {
      return x.real({i[0], i[1], std::min(int64_t(at[0]) + down, shape[2] - 1),
                     std::min(int64_t(at[1]) + right, shape[3] - 1)});
    };
    if (!blends && identity) return out.holds_exactly(i, pixel(0, 0));
    const double v = at[0] - std::floor(at[0]), u = at[1] - std::floor(at[1]);
    const auto row = [&](int down) { return (1 - u) * pixel(down, 0) + u * pixel(down, 1); };
    return out.holds_nearly(i, epilogue((1 - v) * row(0) + v * row(1), i, i[1]));
  });
}

bool multiplies() {
  const int64_t b = between(1, 2), m = awkward_size() * one_of({1, 1, 5}), n = awkward_size();
  const int64_t k = one_of({1, 3, 4, 8, 15, 16, 33, 64, 131});
  Tensor x({b, m, k, 1}, multiplied_type(), 0.02), out({b, m, n, 1}, any_type(), 0.031);
  Weight weight({b, n, k, 1}, n, k);
  if (between(0, 1)) weight.strides[0] = 0;
  const Epilogue epilogue(out, n, between(0, 1));
  return passes(Kernel::gemm, args_of(x, out, epilogue, &weight), out, [&](Index i) {
    double sum = weight.biases[i[2]];
    for (int64_t j = 0; j < k; ++j) {
      sum += x.real({i[0], i[1], j, 0}) * weight.real({i[0], i[2], j, 0}, i[2]);
    }
    return out.holds_nearly(i, epilogue(sum, i, i[2]));
  });
}

// If `exactly`, with unit scales and no epilogue, so that the result is the integer sum itself.
bool convolves(bool exactly) {
  const bool depthwise = !between(0, 4), plain = !between(0, 2), is_gemm = !plain && between(0, 1);
  const int64_t groups = depthwise ? awkward_size() : one_of({1, 1, 1, 2});
  const int64_t r = depthwise ? 1 : one_of({1, 1, 2, 3});
  const int64_t inputs = depthwise ? 1 : one_of({1, 3, 8, 17, 20, 24, 32, 80});
  const int64_t outputs = depthwise ? 1
                          : r > 1   ? r * r * between(1, 3)
                                    : one_of({1, 3, 16, 19, 48, 70});
  const int64_t channels = groups * outputs;
  Index shape{between(1, 2), groups * inputs}, size{shape[0], channels / (r * r)};
  qops_window w{};
  for (int axis = 0; axis < 2; ++axis) {
    w.size[axis] = plain ? 3 : is_gemm ? 1 : one_of({1, 2, 3, 5});
    w.stride[axis] = plain ? 1 : between(1, 2);
    w.dilation[axis] = plain ? 1 : between(1, 2);
    w.padding[axis] = is_gemm ? 0 : between(0, 2);
    const int64_t reach = w.dilation[axis] * (w.size[axis] - 1) + 1;
    shape[2 + axis] = reach + between(0, axis ? 21 : 5);
    size[2 + axis] = ((shape[2 + axis] + 2 * w.padding[axis] - reach) / w.stride[axis] + 1) * r;
  }
  Tensor x(shape, multiplied_type(), exactly ? 1 : 0.02);
  Tensor out(size, exactly ? QOPS_FLOAT32 : any_type(), 0.031);
  Weight weight({channels, inputs, w.size[0], w.size[1]}, channels, inputs * w.size[0] * w.size[1]);
  if (exactly) {
    std::fill(weight.scales.begin(), weight.scales.end(), 1);
    std::fill(weight.biases.begin(), weight.biases.end(), 0);
    x.shrink(one_of({0, 1, 2})), weight.shrink(between(0, 1));
  }
  const Epilogue epilogue(out, channels, exactly || between(0, 1));
  Args args = args_of(x, out, epilogue, &weight);
  args.window = w, args.groups = groups, args.shuffle = r;
  const Tensor gate(size, any_type(), 0.005);
  qops::Instruction tail[] = {{qops::Instruction::kMultiply, gate}};
  const bool is_gated = !exactly && between(0, 1);
  if (is_gated) args.tail = tail, args.tail_length = 1;
  return passes(
      Kernel::conv2d, args, out,
      [&](Index i) {
        const int64_t channel = (i[1] * r + i[2] % r) * r + i[3] % r;
        double sum = weight.biases[channel];
        for_each(Index{1, inputs, w.size[0], w.size[1]}.data(), [&](Index tap) {
          const int64_t y = i[2] / r * w.stride[0] + tap[2] * w.dilation[0] - w.padding[0];
          const int64_t z = i[3] / r * w.stride[1] + tap[3] * w.dilation[1] - w.padding[1];
          if (y < 0 || y >= shape[2] || z < 0 || z >= shape[3]) return;
          sum += x.real({i[0], channel / outputs * inputs + tap[1], y, z}) *
                 weight.real({channel, tap[1], tap[2], tap[3]}, channel);
        });
        if (exactly) return out.holds_exactly(i, float(sum));
        return out.holds_nearly(i, epilogue(sum, i, channel) * (is_gated ? gate.real(i) : 1));
      },
      qops::Method(exactly ? between(qops::kAnyMethod, qops::kWinograd) : 0));
}

// One step of an LSTM, from a state of zeros. Each row of the input is rounded to its own scale.
bool recurs() {
  const int64_t batch = between(1, 7), inputs = awkward_size(), cells = awkward_size();
  Tensor x({1, batch, inputs, 1}, QOPS_FLOAT32, 1);
  Weight input({4 * cells, inputs, 1, 1}, 4 * cells, inputs);
  Weight state({4 * cells, cells, 1, 1}, 4 * cells, cells);
  std::vector<float> h(batch * cells), c(h), result(h);
  const auto dense = [&](std::vector<float>& data, int rank) {
    qops_tensor t{data.data(), {batch, cells, 1, 1}, {cells, 1}};
    if (rank == 3) t = {data.data(), {1, batch, cells, 1}, {0, cells, 1}};
    return t.dtype = QOPS_FLOAT32, t;
  };
  const qops::Direction direction{
      {input, vector_of(input.biases)}, {state}, {}, dense(h, 2), dense(c, 2), dense(result, 3)};
  Args args;
  args.x = x, args.directions = &direction, args.direction_count = 1;
  qops::launch(Kernel::lstm_layer, isa, {}, args);
  bool right = true;
  for_each(Index{1, batch, cells, 1}.data(), [&](Index i) {
    float largest = 0;
    for (int64_t k = 0; k < inputs; ++k)
      largest = std::max(largest, std::abs(x.real({0, i[1], k})));
    const auto gate = [&](int number) {
      const int64_t row = number * cells + i[2];
      double sum = input.biases[row];
      for (int64_t k = 0; k < inputs; ++k) {
        const float code = std::nearbyint(x.real({0, i[1], k}) * (127 / largest));
        sum += code * largest / 127 * input.real({row, k}, row);
      }
      return number == 2 ? std::tanh(sum) : 1 / (1 + std::exp(-sum));
    };
    const double expected = gate(3) * std::tanh(gate(0) * gate(2));
    right = right && std::abs(result[i[1] * cells + i[2]] - expected) < 1e-4;
  });
  return right;
}

const struct {
  const char* name;
  int cases;
  bool (*passes)();
} kGroups[] = {
    {"shuffle", 200, [] { return shuffles(false); }},
    {"unshuffle", 200, [] { return shuffles(true); }},
    {"nearest", 200, [] { return resizes(one_of({QOPS_NEAREST, QOPS_NEAREST_EXACT})); }},
    {"bilinear", 150, [] { return resizes(QOPS_BILINEAR); }},
    {"gemm", 200, multiplies},
    {"conv2d", 100, [] { return convolves(false); }},
    {"sums", 220, [] { return convolves(true); }},
    {"lstm", 30, recurs},
};

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  isa = qops_best_isa(-1);
  if (words.at(0) != "best") {
    for (isa = 0; qops_isa_name(isa) && words[0] != qops_isa_name(isa);) ++isa;
    if (!qops_isa_name(isa)) return 2;
  }
  int ran = 0;
  for (const auto& group : kGroups) {
    if (count > 2 && !std::count(words.begin(), words.end(), group.name)) continue;
    for (int seed = 0; seed < group.cases; ++seed, ++ran) {
      generator.seed(seed);
      if (group.passes()) continue;
      std::printf("%s fails with seed %d\n", group.name, seed);
      ++failures;
    }
  }
  std::printf("%s: %d of %d cases pass", qops_isa_name(isa), ran - failures, ran);
  for (const qops::Method method : methods) {
    if (method) std::printf(", %s", qops_kernel_name(method));
  }
  std::puts("");
  return failures || !ran;
}
