// A pixel shuffle is an elementwise op between two six-dimensional views.
#include "elementwise.h"

namespace qops::QOPS_ISA {
namespace {

// `deep` is whichever of `x` and `out` has the more channels.
void shuffle(const Context& context, const Args& a, int64_t r, Operand deep) {
  const qops_tensor& deep_tensor = deep == kX ? a.x : a.out;
  const int64_t *sizes = deep_tensor.sizes, *d = deep_tensor.strides;
  const int64_t* w = (deep == kX ? a.out : a.x).strides;
  Axes<kOperands> axes{{sizes[0], {d[0], w[0]}},     {sizes[1] / (r * r), {d[1] * r * r, w[1]}},
                       {sizes[2], {d[2], w[2] * r}}, {r, {d[1] * r, w[2]}},
                       {sizes[3], {d[3], w[3] * r}}, {r, {d[1], w[3]}}};
  if (deep == kOut) {
    for (auto& axis : axes) std::swap(axis.strides[kX], axis.strides[kOut]);
  }
  elementwise(context, a, axes);
}

}  // namespace

void pixel_shuffle(const Context& context, const Args& args) {
  shuffle(context, args, args.shuffle, kX);
}

void pixel_unshuffle(const Context& context, const Args& args) {
  shuffle(context, args, args.window.stride[0], kOut);
}

}  // namespace qops::QOPS_ISA
