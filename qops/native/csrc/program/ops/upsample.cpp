#include "resize.h"

namespace qops::ops {

Sizes Resize::shape(const Builder& b) const {
  expect_image(b[x], "x");
  Sizes shape = b[x].sizes;
  for (int axis = 0; axis < 2; ++axis) {
    int64_t& side = shape[2 + axis];
    side = factors ? int64_t(std::min(double(side) * factors[axis].real, 0x1p60))
                   : b.integer(size[axis]);
    expect(side > 0, factors ? "scale_factors" : "size", " must give a positive height and width");
  }
  return shape;
}

void Resize::add(Builder& b, const Operand& source, const Operand& out,
                 const qops_epilogue& epilogue) const {
  Args args;
  args.x = source.tensor(), args.out = out.tensor(), args.epilogue = epilogue;
  args.mode = qops_resize_mode(index_in(kResizeModeNames, mode));
  args.align_corners = align_corners.integer;
  // Some of eager PyTorch's kernels ignore the scale factor when a side stays the same or exactly
  // doubles. Reproduce those cases, so that the same source pixels are read.
  const bool wide_pixels = source.size(1) > 3 && b.eager(x).has_order(kChannelsLast);
  const bool doubles =
      args.mode == QOPS_NEAREST && (wide_pixels || out.size(2) + out.size(3) <= 128);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t from = source.size(2 + axis), to = out.size(2 + axis);
    const bool is_shortcut =
        to == from ? doubles || args.mode == QOPS_BILINEAR : doubles && to == 2 * from;
    args.steps[axis] =
        factors && !is_shortcut ? float(1 / factors[axis].real) : float(from) / float(to);
    if (args.align_corners) args.steps[axis] = to > 1 ? float(from - 1) / float(to - 1) : 0;
  }
  b.add(Kernel::upsample, args, true);
}

void upsample(Builder& b, const Node& node) {
  const Item& factors = node["scale_factors"];
  const Resize resize{node["x"], node["mode"], node["align_corners"], node["size"].items.data(),
                      factors ? &factors[0] : nullptr};
  const Sizes shape = resize.shape(b);
  const Operand out = b.out(shape, b.order(4, b.eager(node["x"]).looks_channels_last()));
  qops_epilogue epilogue = b.epilogue(shape[1]);
  if (const auto residual = b.residual(shape)) epilogue.residual = residual->tensor();
  resize.add(b, b.operand("x"), out, epilogue);
}

}  // namespace qops::ops
