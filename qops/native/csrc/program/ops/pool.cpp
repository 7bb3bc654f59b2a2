#include <algorithm>

#include "builder.h"

namespace qops::ops {
namespace {

// Drops the taps of a max pool that only ever see padding, since the kernel would visit each.
void trim(qops_window& w, int axis, int64_t size, int64_t results) {
  int64_t &window = w.size[axis], &step = w.stride[axis], &pad = w.padding[axis];
  const int64_t gap = w.dilation[axis];
  if (window <= 2 * size + 8) return;
  // If both stride and padding exceed the image, there are at most two results. Shrinking the
  // window, the stride and the padding by the same amount then removes only padding.
  const int64_t slack = gap == 1 ? std::max<int64_t>(std::min(pad, step) - size, 0) : 0;
  window -= slack, step -= slack, pad -= slack;
  const int64_t before = std::max<int64_t>(pad - (results - 1) * step, 0) / gap;
  window -= before, pad -= before * gap;
  window = std::min(window, (size - 1 + pad) / gap + 1);
}

void add_pool(Builder& b, const Node& node, Kernel kernel, Args args, const Sizes& shape) {
  args.x = b.operand("x").tensor();
  args.out = b.out(shape, b.order(4, b.eager(node["x"]).looks_channels_last())).tensor();
  b.add(kernel, args, kernel == Kernel::pool2d);
}

void add_adaptive_pool(Builder& b, const Node& node, qops_reduction reduction) {
  const View& x = b[node["x"]];
  expect_image(x, "x");
  const Sizes size = b.integers(node["size"]);
  expect(size.size() == 2 && size[0] >= 0 && size[1] >= 0, "size must be a height and a width");
  Args args;
  args.reduction = reduction;
  add_pool(b, node, Kernel::adaptive_pool2d, args, {x.size(0), x.size(1), size[0], size[1]});
}

}  // namespace

void pool2d(Builder& b, const Node& node) {
  Sizes shape = b[node["x"]].sizes;
  expect_image(b[node["x"]], "x");
  Args args;
  args.reduction = qops_reduction(index_in(kReductionNames, node["reduction"]));
  qops_window& w = args.window;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t size = shape[2 + axis], window = w.size[axis] = node["kernel_size"][axis].integer;
    const int64_t step = w.stride[axis] = node["stride"][axis].integer;
    const int64_t pad = w.padding[axis] = node["padding"][axis].integer;
    const int64_t gap = w.dilation[axis] = node["dilation"][axis].integer;
    expect(gap == 1 || args.reduction == QOPS_MAX, "dilation must be 1 for an average");
    expect(pad <= window / 2, "padding must be at most half of kernel_size");
    int64_t last_start = size + 2 * pad - gap * (window - 1) - 1;
    // A last, partial window counts only if it starts inside the image.
    if (node["ceil_mode"].integer) last_start = std::min(last_start + step - 1, size + pad - 1);
    expect(last_start >= 0, "x is smaller than kernel_size");
    shape[2 + axis] = last_start / step + 1;
    if (args.reduction == QOPS_MAX) trim(w, axis, size, shape[2 + axis]);
  }
  args.bottom_padding = w.padding[0];
  add_pool(b, node, Kernel::pool2d, args, shape);
}

void adaptive_avg_pool2d(Builder& b, const Node& node) { add_adaptive_pool(b, node, QOPS_AVG); }

void adaptive_max_pool2d(Builder& b, const Node& node) { add_adaptive_pool(b, node, QOPS_MAX); }

}  // namespace qops::ops
