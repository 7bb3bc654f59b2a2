#include <cstdlib>

#include "epilogue.h"
#include "parallel.h"
#include "requantize.h"
#include "scratch.h"
namespace qops::QOPS_ISA {
void conv2d(const qops_context&, const qops_conv2d_args&) { std::abort(); }
}  // namespace qops::QOPS_ISA
