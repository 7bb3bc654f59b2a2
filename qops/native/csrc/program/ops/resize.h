// The arguments of `interpolate`, which both upsample and cat take.
#pragma once

#include "builder.h"

namespace qops::ops {

struct Resize {
  Sizes shape(const Builder& builder) const;
  void add(Builder& builder, const Operand& x, const Operand& out,
           const qops_epilogue& epilogue = {}) const;

  const Item &x, &mode, &align_corners;
  const Item *size, *factors;  // Each a height and a width. The size counts if `factors` is null.
};

}  // namespace qops::ops
