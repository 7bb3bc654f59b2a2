// Rearranging narrow pixels in registers, in one pass: shuffles of a few channels.
#pragma once

#include "elementwise.h"
#include "finisher.h"

namespace qops::QOPS_ISA {

// Does nothing and returns false unless it applies and beats the transposes of `Mover`.
bool weave(const Context& context, const Args& args, const Axes<kOperands>& axes,
           const Converter& convert);

}  // namespace qops::QOPS_ISA
