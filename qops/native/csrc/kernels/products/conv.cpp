// Picks a convolution's kernel.
#include "short_sums.h"

namespace qops::QOPS_BASE_ISA {
void conv2d(const Context& context, const Args& args);
}

namespace qops::QOPS_ISA {

using namespace products;

void gemm(const Context& context, const Args& args);

namespace {

// A 1×1 convolution is a GEMM wherever the pixels of each tensor are evenly spaced.
bool multiply_pixels_as_rows(const Context& context, const Args& args) {
  const qops_window& w = args.window;
  if (std::max({w.size[0], w.size[1], w.stride[0], w.stride[1], args.groups, args.shuffle}) > 1 ||
      w.padding[0] || w.padding[1] ||
      !std::equal(args.x.sizes + 2, args.x.sizes + 4, args.out.sizes + 2)) {
    return false;
  }
  const auto [images, _, height, width] = args.out.sizes;
  Args rows = args;
  bool images_join = true;
  for (qops_tensor* t : {&rows.x, &rows.out, &rows.epilogue.residual}) {
    const auto [image, channel, down, across] = t->strides;
    if (height > 1 && width > 1 && down != across * width) return false;
    const int64_t pixel = width > 1 ? across : height > 1 ? down : image;
    images_join &= image == pixel * height * width;
    t->sizes[2] = t->sizes[1], t->sizes[3] = 1;
    t->strides[1] = pixel, t->strides[2] = channel;
  }
  for (qops_tensor* t : {&rows.x, &rows.out, &rows.epilogue.residual}) {
    t->sizes[0] = images_join ? 1 : images;
    t->sizes[1] = (images_join ? images : 1) * height * width;
  }
  qops_tensor& weight = rows.weight;
  std::rotate(weight.sizes, weight.sizes + 3, weight.sizes + 4);
  std::rotate(weight.strides, weight.strides + 3, weight.strides + 4);
  gemm(context, rows);
  return true;
}

}  // namespace

void conv2d(const Context& context, const Args& args) {
  if (multiply_pixels_as_rows(context, args)) return;
  const Product product{args, 0};
  if constexpr (kByteOperands) {
    if (!fits_byte_operands(product)) return QOPS_BASE_ISA::conv2d(context, args);
  }
  const bool depthwise = args.weight.sizes[1] == 1 && args.groups == product.channels();
  if (depthwise && args.shuffle == 1) return multiply_depthwise(context, product);
  const ShortSums direct(context, product);
  if (!multiply_winograd(context, product, direct.cost)) direct.multiply(context, product);
}

}  // namespace qops::QOPS_ISA
