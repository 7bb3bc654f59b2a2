// Picks a GEMM's kernel.
#include "short_sums.h"

namespace qops::QOPS_BASE_ISA {
void gemm(const Context& context, const Args& args);
}

namespace qops::QOPS_ISA {

using namespace products;

namespace {

// Permutes a 3-D tensor into a 4-D one. Each 3 in `order` stands for a new dimension of size 1.
qops_tensor rearranged(const qops_tensor& t, std::initializer_list<int> order) {
  qops_tensor result = t;
  int i = 0;
  for (int from : order) {
    result.sizes[i] = from == 3 ? 1 : t.sizes[from];
    result.strides[i++] = from == 3 ? 0 : t.strides[from];
  }
  return result;
}

// Views [B, M, K] times [B, N, K] as a 1×1 convolution of B images of 1 × M pixels.
Product as_convolution(const Args& args) {
  const auto image = [](const qops_tensor& t) { return rearranged(t, {0, 2, 3, 1}); };
  Product product{args, args.weight.sizes[0] > 1 ? args.weight.strides[0] : 0};
  product.x = image(args.x), product.out = image(args.out);
  product.weight = rearranged(args.weight, {1, 2, 3, 3});
  product.epilogue.residual = image(args.epilogue.residual);
  return product;
}

}  // namespace

void products::multiply_matrices(const Context& context, const Product& product) {
  // Only the general kernel packs its weights, so the others have nothing to do before a real run.
  const auto unless_packing = [&](Method method, auto multiply) {
    context.report(method);
    if (context.purpose == Purpose::kRun) multiply(context, product);
  };
  const bool picks = context.forced == kAnyMethod;
  const bool takes_bytes = picks && !is_wide(product.x);
  if (takes_bytes && product.channels() == 1 && product.x.strides[1] == 1) {
    return unless_packing(kOneColumn, multiply_one_column);
  }
  if (picks && product.width() <= kFewRows && product.weight.strides[1] == 1) {
    return unless_packing(kFewRowsMethod, multiply_few_rows);
  }
  if (takes_bytes && has_short_rows(product))
    return unless_packing(kShortRows, multiply_short_rows);
  ShortSums(context, product).multiply(context, product);
}

void gemm(const Context& context, const Args& args) {
  const Product product = as_convolution(args);
  if constexpr (kByteOperands) {
    if (!fits_byte_operands(product)) return QOPS_BASE_ISA::gemm(context, args);
  }
  multiply_matrices(context, product);
}

}  // namespace qops::QOPS_ISA
