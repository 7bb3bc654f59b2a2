// Rearranging narrow pixels in registers, in one pass: shuffles of a few channels.
#pragma once

#include "elementwise.h"
#include "epilogue_writer.h"

namespace qops::QOPS_ISA {

// Does nothing and returns false unless it applies and beats the transposes of `BlockCopy`.
bool shuffle_narrow_pixels(const Context& context, const Args& args, const Axes<kOperands>& axes,
                           const Converter& convert);

}  // namespace qops::QOPS_ISA
