#include <cstdlib>

#include "epilogue.h"
#include "parallel.h"
#include "requantize.h"
#include "scratch.h"
namespace qops::QOPS_ISA {
void upsample(const qops_context&, const qops_upsample_args&) { std::abort(); }
}  // namespace qops::QOPS_ISA
