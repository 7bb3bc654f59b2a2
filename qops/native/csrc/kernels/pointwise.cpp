#include <cstdlib>

#include "epilogue.h"
#include "parallel.h"
#include "requantize.h"
#include "scratch.h"
namespace qops::QOPS_ISA {
void pointwise(const qops_context&, const qops_pointwise_args&) { std::abort(); }
}  // namespace qops::QOPS_ISA
