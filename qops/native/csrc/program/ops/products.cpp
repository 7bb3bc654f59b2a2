// Lowers the products: conv2d, gemm and dynamic_gemm.
#include "builder.h"

namespace qops::ops {
namespace {

// Limits the length of a reduction: a sum of 32,768 products of 255 × 255 still fits int32.
void expect_short_sum(int64_t length) {
  expect(length <= kMaxReduction, "weight sums more than ", std::to_string(kMaxReduction),
         " products, which could overflow int32");
}

Args product_args(const Builder& b, const Node& node, int64_t channels) {
  Args args;
  args.bias = b.vector("bias", node["bias"], channels);
  args.epilogue = b.epilogue(channels);
  args.cache = node.caches[0].get();
  return args;
}

Sizes product_shape(const View& x, const View& weight) {
  expect(weight.rank() >= 2 && x.rank() >= std::min(weight.rank() - 1, 2),
         "x and weight have too few dimensions");
  expect(x.size(-1) == weight.size(-1), "x and weight must agree in their last dimension");
  expect_short_sum(x.size(-1));
  Sizes shape(x.sizes.begin(), x.sizes.end() - 1),
      batch(weight.sizes.begin(), weight.sizes.end() - 2);
  if (!batch.empty()) batch.push_back(1);
  std::optional<Sizes> rows = broadcast(shape, batch);
  expect(rows.has_value(), "the batches of x and weight must broadcast");
  rows->push_back(weight.size(-2));
  return *rows;
}

// Lowers a matrix product with K = 0, whose result is just the epilogue applied to the bias.
void add_bias_alone(Builder& b, const Node& node, qops_epilogue epilogue, const Operand& out) {
  static constexpr float kZero = 0;
  const View bias = node["bias"] ? b[node["bias"]] : View{{}, {}, QOPS_FLOAT32, {}, &kZero};
  std::optional<View> slope;
  if (node["slope"]) slope = b.reshaped(b[node["slope"]], {b[node["slope"]].count()});
  epilogue.slope = {};
  add_pointwise(b, out, plain(bias), epilogue, {}, b.residual(out.sizes), slope);
}

// Reshapes `x` to [B, M, K] and the weight to [B, N, K], as the kernels need. It then calls
// `add(args, x, out)` with the reshaped `x` and result, to append the step.
template <typename Add>
void add_product(Builder& b, const Node& node, Kernel kernel, const Add& add) {
  const View& x = b[node["x"]];
  const Sizes shape = product_shape(x, b[node["weight"]]);
  const int64_t n = shape.back(), k = x.size(-1);
  const Operand weight = b.operand("weight", n);
  expect(!node["memory_format"].integer, "memory_format must be contiguous");
  const Operand out = b.out(shape, default_order(shape.size()), shape.size() == 2);
  Args args = product_args(b, node, n);
  const std::optional<Operand> residual = b.residual(shape, k && kernel == Kernel::gemm ? n : 1);
  if (!out.count()) return;
  if (!k) return add_bias_alone(b, node, args.epilogue, out);

  const int64_t m = weight.rank() == 2 ? out.count() / n : out.size(-2),
                batch = out.count() / (m * n);
  const auto matrices = [&](const View& t, int64_t height, int64_t width) {
    Sizes all(shape.begin(), shape.end() - (weight.rank() == 2 ? shape.size() : 2));
    all.insert(all.end(), {height, width});
    return b.reshaped(weight.rank() == 2 ? t : t.expanded(all), {batch, height, width});
  };
  args.weight = weight.with(matrices(weight, n, k)).tensor();
  if (residual) args.epilogue.residual = residual->with(matrices(*residual, m, n)).tensor();
  const Operand products = out.with(matrices(out, m, n));
  add(args, matrices(x, m, k), products);
}

}  // namespace

void gemm(Builder& b, const Node& node) {
  const Operand x = b.operand("x");
  add_product(b, node, Kernel::gemm, [&](Args& args, const View& rows, const Operand& out) {
    args.x = x.with(rows).tensor(), args.out = out.tensor();
    b.add(Kernel::gemm, args, false);
  });
}

void dynamic_gemm(Builder& b, const Node& node) {
  expect(b[node["weight"]].rank() == 2, "weight must have 2 dimensions");
  add_product(b, node, Kernel::dynamic_gemm, [&](Args& args, const View& rows, const Operand& out) {
    args.out = out.tensor(), args.factor = rows.tensor();
    args.per_row = node["per_row"].integer;
    const int64_t m = rows.size(1) + args.per_row;
    args.x = b.temporary({1, m, rows.size(2)}, qops_dtype(node["x_dtype"].integer)).tensor();
    if (args.per_row) {
      args.slope = b.temporary({1, m, args.out.sizes[2] + 2}, QOPS_FLOAT32).tensor();
    }
    args.x.qmin = int32_t(node["x_qmin"].integer), args.x.qmax = int32_t(node["x_qmax"].integer);
    args.eps = float(node["eps"].real), args.symmetric = node["symmetric"].integer;
    b.add(Kernel::dynamic_gemm, args, false);
  });
}

void conv2d(Builder& b, const Node& node) {
  const Operand x = b.operand("x");
  const View& filters = b[node["weight"]];
  expect_image(x, "x");
  expect_image(filters, "weight");
  const int64_t channels = filters.size(0), groups = node["groups"].integer,
                r = node["shuffle"].integer;
  expect(filters.size(1) && x.size(1) == filters.size(1) * groups && channels % groups == 0,
         "weight does not fit the channels of x");
  expect(channels % (r * r) == 0, "shuffle squared must divide the output channels");
  expect_short_sum(filters.size(1) * filters.size(2) * filters.size(3));

  Args args = product_args(b, node, channels);
  qops_window& w = args.window;
  Sizes shape{x.size(0), channels / (r * r)};
  for (int axis = 0; axis < 2; ++axis) {
    w.size[axis] = filters.size(2 + axis), w.stride[axis] = node["stride"][axis].integer;
    w.padding[axis] = node["padding"][axis].integer,
    w.dilation[axis] = node["dilation"][axis].integer;
    const int64_t padded = x.size(2 + axis) + w.padding[axis] + node["padding"][2 + axis].integer;
    const int64_t room = padded - w.dilation[axis] * (w.size[axis] - 1) - 1;
    expect(room >= 0, "x is smaller than weight's window");
    shape.push_back((room / w.stride[axis] + 1) * r);
  }
  const bool channels_last =
      b.eager(node["x"]).looks_channels_last() || b.eager(node["weight"]).looks_channels_last();
  const Operand out = b.out(shape, b.order(4, channels_last));
  args.weight = b.operand("weight", channels).tensor();
  args.groups = groups, args.shuffle = r;
  if (const auto residual = b.residual(shape, r == 1 ? channels : 1)) {
    args.epilogue.residual = residual->tensor();
  }
  args.x = x.tensor(), args.out = out.tensor();
  b.add(Kernel::conv2d, args, true);
}

}  // namespace qops::ops
