// Picks a convolution's kernel.
#include "scratch.h"
#include "short_sums.h"

namespace qops::QOPS_BASE_ISA {
void conv2d(const Context& context, const Args& args);
}

namespace qops::QOPS_ISA {

using namespace products;

namespace {

// Runs a plain 1×1 convolution as a GEMM whose rows are the pixels. Returns false for any other
// convolution, or if some tensor's pixels are not evenly spaced within an image.
bool multiply_pixels_as_rows(const Context& context, Product rows) {
  const qops_window& w = rows.window;
  if (std::max({w.size[0], w.size[1], w.stride[0], w.stride[1], rows.groups, rows.shuffle}) > 1 ||
      w.padding[0] || w.padding[1] ||
      !std::equal(rows.x.sizes + 2, rows.x.sizes + 4, rows.out.sizes + 2)) {
    return false;
  }
  const int64_t images = rows.images(), height = rows.height(), width = rows.width();
  rows.tail = scratch_copy(rows.tail, rows.tail_length);
  bool rows_join = true, images_join = true;
  for_each_image(rows, [&](qops_tensor& t, bool) {
    auto& [image, channel, down, across] = t.strides;
    rows_join &= height == 1 || width == 1 || down == across * width;
    across = width > 1 ? across : height > 1 ? down : image;
    images_join &= image == across * height * width;
  });
  if (!rows_join) return false;
  for_each_image(rows, [&](qops_tensor& t, bool) {
    t.sizes[0] = images_join ? 1 : images, t.sizes[2] = 1, t.strides[2] = 0;
    t.sizes[3] = (images_join ? images : 1) * height * width;
  });
  multiply_matrices(context, rows);
  return true;
}

}  // namespace

void conv2d(const Context& context, const Args& args) {
  const Product product{args, 0};
  if constexpr (kByteOperands) {
    if (!fits_byte_operands(product)) return QOPS_BASE_ISA::conv2d(context, args);
  }
  if (multiply_pixels_as_rows(context, product)) return;
  const bool depthwise = args.weight.sizes[1] == 1 && args.groups == product.channels();
  if (depthwise && args.shuffle == 1) return multiply_depthwise(context, product);
  const ShortSums direct(context, product);
  if (!multiply_winograd(context, product, direct.cost)) direct.multiply(context, product);
}

}  // namespace qops::QOPS_ISA
