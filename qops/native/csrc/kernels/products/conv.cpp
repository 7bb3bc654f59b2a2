// Picks a convolution's kernel.
#include "short_sums.h"

namespace qops::avx512 {
void conv2d(const qops_context& context, const qops_conv2d_args& args);
}

namespace qops::QOPS_ISA {

using namespace products;

void conv2d(const qops_context& context, const qops_conv2d_args& args) {
  const Product product{args, 0};
  if constexpr (kByteOperands) {
    if (!fits_byte_operands(product)) return avx512::conv2d(context, args);
  }
  const bool depthwise = args.weight.sizes[1] == 1 && args.groups == product.channels();
  if (depthwise && args.shuffle == 1) return multiply_depthwise(context, product);
  const ShortSums direct(product);
  if (!multiply_winograd(context, product, direct.cost)) direct.multiply(context, product);
}

}  // namespace qops::QOPS_ISA
