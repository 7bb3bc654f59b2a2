// Lowers layer_norm and group_norm.
#include <cfloat>

#include "builder.h"

namespace qops::ops {
namespace {

// Adds the step of either norm. Each tensor is reshaped to `flat`, the kernel's three dimensions.
void add_norm(Builder& b, const Node& node, Kernel kernel, Args args, const Operand& out,
              int64_t channels, const Sizes& flat) {
  const double eps = node["eps"].real;
  expect(eps >= 0 && eps <= FLT_MAX, "eps must be finite and not negative");
  args.eps = float(eps), args.epilogue = b.epilogue(channels);
  args.norm_weight = b.floats("weight", channels, 1);
  args.bias = b.floats("bias", channels, 0), args.gains = b.floats("gains", channels, 1);
  const auto flattened = [&](const Operand& t) { return t.with(b.reshaped(t, flat)).tensor(); };
  args.x = flattened(b.gained("x", channels)), args.out = flattened(out);
  if (node["addend"]) {
    expect(b[node["addend"]].sizes == out.sizes, "addend must have x's shape");
    args.factor = flattened(b.operand("addend"));
  }
  if (const auto residual = b.residual(out.sizes)) args.epilogue.residual = flattened(*residual);
  // Set the row stride even if a batch entry has one row, when the view's own stride is arbitrary.
  if (kernel == Kernel::layer_norm) args.out.strides[1] = channels;
  b.add(kernel, args, false);
}

}  // namespace

void layer_norm(Builder& b, const Node& node) {
  const Sizes shape = b[node["x"]].sizes;
  expect(!shape.empty(), "x has no dimension for the channels");
  expect(!node["memory_format"].integer, "memory_format must be contiguous");
  const int64_t batch = shape.size() > 2 ? shape[0] : 1;
  const int64_t rows = count_of({shape.begin() + (shape.size() > 2), shape.end() - 1});
  Args args;
  args.rms = node["rms"].integer;
  b.read_windows(args, batch * rows);
  const Operand out = b.out(shape, default_order(shape.size()), false);
  add_norm(b, node, Kernel::layer_norm, args, out, shape.back(), {batch, rows, shape.back()});
}

void group_norm(Builder& b, const Node& node) {
  const Sizes shape = b[node["x"]].sizes;
  expect(shape.size() > 1, "x has no dimension for the channels");
  Args args;
  args.groups = node["groups"].integer;
  expect(shape[1] % args.groups == 0, "groups must divide the channels");
  const Order order = b.order(shape.size(), b.eager(node["x"]).looks_channels_last());
  const Sizes flat{shape[0], shape[1], count_of({shape.begin() + 2, shape.end()})};
  add_norm(b, node, Kernel::group_norm, args, b.out(shape, order, false), shape[1], flat);
}

}  // namespace qops::ops
