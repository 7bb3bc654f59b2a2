#include <cstdlib>

#include "epilogue.h"
#include "parallel.h"
#include "requantize.h"
#include "scratch.h"
namespace qops::QOPS_ISA {
void pixel_shuffle(const qops_context&, const qops_pixel_shuffle_args&) { std::abort(); }
void pixel_unshuffle(const qops_context&, const qops_pixel_unshuffle_args&) { std::abort(); }
}  // namespace qops::QOPS_ISA
