// The kernel table of this ISA: its own product kernels, and all others from QOPS_BASE_ISA.
#include "kernels.h"

#define QOPS_DECLARE(name) void name(const Context&, const Args&);
#define QOPS_OF_BASE(name) QOPS_BASE_ISA::name,
#define QOPS_OWN(name) name,

namespace qops::QOPS_BASE_ISA {
QOPS_FOR_EACH_MOVEMENT(QOPS_DECLARE)
}

namespace qops::QOPS_ISA {

QOPS_FOR_EACH_PRODUCT(QOPS_DECLARE)

extern const KernelTable kKernels = {QOPS_FOR_EACH_MOVEMENT(QOPS_OF_BASE)
                                         QOPS_FOR_EACH_PRODUCT(QOPS_OWN)};

}  // namespace qops::QOPS_ISA
