// Picks a GEMM's kernel.
#include "short_sums.h"

namespace qops::avx512 {
void gemm(const qops_context& context, const qops_gemm_args& args);
}

namespace qops::QOPS_ISA {

using namespace products;

namespace {

// The dimensions in the given order. The fourth, which the tensor lacks, has size 1.
qops_tensor rearranged(const qops_tensor& t, std::initializer_list<int> order) {
  qops_tensor result = t;
  int i = 0;
  for (int from : order) {
    result.sizes[i] = from == 3 ? 1 : t.sizes[from];
    result.strides[i++] = from == 3 ? 0 : t.strides[from];
  }
  return result;
}

Product as_convolution(const qops_gemm_args& args) {
  const auto image = [](const qops_tensor& t) { return rearranged(t, {0, 2, 3, 1}); };
  const qops_window window{{1, 1}, {1, 1}, {0, 0}, {1, 1}};
  Product product{{image(args.x), rearranged(args.weight, {1, 2, 3, 3}), image(args.out), args.bias,
                   args.epilogue, window, 1, 1, args.cache},
                  args.weight.sizes[0] > 1 ? args.weight.strides[0] : 0};
  product.epilogue.residual = image(args.epilogue.residual);
  return product;
}

}  // namespace

void gemm(const qops_context& context, const qops_gemm_args& args) {
  const Product product = as_convolution(args);
  if (product.channels() == 1 && product.x.strides[1] == 1) {
    return multiply_one_column(context, product);
  }
  if (product.width() <= kFewRows && product.weight.strides[1] == 1) {
    return multiply_few_rows(context, product);
  }
  if constexpr (kByteOperands) {
    if (!fits_byte_operands(product)) return avx512::gemm(context, args);
  }
  has_short_rows(product) ? multiply_short_rows(context, product)
                          : ShortSums(product).multiply(context, product);
}

}  // namespace qops::QOPS_ISA
