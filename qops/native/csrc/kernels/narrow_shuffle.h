// A one-pass, in-register kernel for channels-last pixel shuffles whose pixels have few bytes.
#pragma once

#include "elementwise.h"
#include "epilogue_writer.h"

namespace qops::QOPS_ISA {

// Runs the op and returns true if this kernel applies and beats the transposes of `BlockCopy`.
// Otherwise it does nothing and returns false.
bool shuffle_narrow_pixels(const Context& context, const Args& args, const Axes<kOperands>& axes,
                           const Converter& convert);

}  // namespace qops::QOPS_ISA
