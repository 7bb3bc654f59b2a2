#include <cstdlib>

#include "epilogue.h"
#include "parallel.h"
#include "requantize.h"
#include "scratch.h"
namespace qops::QOPS_ISA {
void pool2d(const qops_context&, const qops_pool2d_args&) { std::abort(); }
void adaptive_avg_pool2d(const qops_context&, const qops_adaptive_avg_pool2d_args&) {
  std::abort();
}
}  // namespace qops::QOPS_ISA
