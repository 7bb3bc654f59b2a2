// A matrix product as a 1×1 convolution for each batch.
#include <utility>

#include "tensor.h"

namespace qops::QOPS_ISA {

void conv2d(const qops_context&, const qops_conv2d_args&);

static qops_tensor as_image(qops_tensor t, int64_t batch) {
  if (!t.data) return t;
  t.data = address(t, batch, 0, 0);
  t.sizes[0] = 1;
  std::swap(t.sizes[1], t.sizes[2]);
  std::swap(t.strides[1], t.strides[2]);
  return t;
}

void gemm(const qops_context& context, const qops_gemm_args& args) {
  for (int64_t b = 0; b < args.out.sizes[0]; ++b) {
    qops_conv2d_args conv{as_image(args.x, b),
                          args.weight,
                          as_image(args.out, b),
                          args.bias,
                          args.epilogue,
                          {{1, 1}, {1, 1}, {0, 0}, {1, 1}},
                          1,
                          1,
                          nullptr};
    conv.epilogue.residual = as_image(args.epilogue.residual, b);
    conv.weight.data = address(args.weight, b, 0, 0);
    for (int i = 0; i < 3; ++i) {
      conv.weight.sizes[i] = args.weight.sizes[i + 1];
      conv.weight.strides[i] = args.weight.strides[i + 1];
    }
    conv2d(context, conv);
  }
}

}  // namespace qops::QOPS_ISA
