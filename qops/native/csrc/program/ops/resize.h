// The arguments of `interpolate`, which both upsample and cat take.
#pragma once

#include "builder.h"

namespace qops::ops {

struct Resize {
  Sizes shape(const Builder& builder) const;
  void add(Builder& builder, const Operand& x, const Operand& out,
           const qops_epilogue& epilogue = {}) const;

  const Item &x, &mode, &align_corners;
  // Each points to a height and a width. `size` is used only if `factors` is null.
  const Item *size, *factors;
};

}  // namespace qops::ops
