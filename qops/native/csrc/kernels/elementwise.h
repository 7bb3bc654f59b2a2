// The general elementwise loop, which applies an epilogue to `x` or `x * factor` over any strides.
// Given suitable views, it also does pixel shuffles and nearest upsampling by whole factors.
#pragma once

#include "axes.h"
#include "kernels.h"

namespace qops::QOPS_ISA {

enum Operand { kX, kOut, kFactor, kResidual, kSlope, kOperands };

// `axes` takes the place of the tensors' own sizes and strides.
void elementwise(const Context& context, const Args& args, const Axes<kOperands>& axes);

}  // namespace qops::QOPS_ISA
