// The table of instruction sets, and the copy of the kernels that was compiled for each.
#include <array>
#include <string_view>

#include "built_isas.h"
#include "kernels.h"
#include "processor.h"
#include "scratch.h"

namespace qops {

#define QOPS_DECLARE(name)           \
  namespace name {                   \
  extern const KernelTable kKernels; \
  }
QOPS_FOR_EACH_BUILT_ISA(QOPS_DECLARE)
#undef QOPS_DECLARE

namespace {

// The kernels compiled for an instruction set. Null if that set is for another architecture, or the
// compiler is too old for it.
constexpr const KernelTable* built(std::string_view wanted) {
#define QOPS_MATCH(name) \
  if (wanted == #name) return &name::kKernels;
  QOPS_FOR_EACH_BUILT_ISA(QOPS_MATCH)
#undef QOPS_MATCH
  return nullptr;
}

struct Isa {
  const char* name;
  uint32_t needs;
  const KernelTable* kernels = built(name);
};

// Later instruction sets are preferred to earlier ones.
constexpr Isa kIsas[] = {
    {"portable", 0},
    {"avx2", kAvx2},
    {"avx_vnni", kAvx2 | kAvxVnni},
    {"avx512", kAvx2 | kAvx512},
    {"avx512_vnni", kAvx2 | kAvx512 | kAvx512Vnni},
    {"amx", kAvx2 | kAvx512 | kAvx512Vnni | kAmx},
    {"neon_dot", kNeonDot},
    {"neon_i8mm", kNeonDot | kNeonI8mm},
};

}  // namespace

void launch(Kernel kernel, int32_t isa, const Context& context, const Args& args) {
  const ScratchScope scope;
  (*kIsas[isa].kernels)[int(kernel)](context, args);
}

}  // namespace qops

const char* qops_isa_name(int32_t isa) {
  return size_t(isa) < std::size(qops::kIsas) ? qops::kIsas[isa].name : nullptr;
}

int32_t qops_best_isa(int32_t most) {
  int32_t isa = int32_t(std::min(size_t(most), std::size(qops::kIsas) - 1));
  while (!qops::kIsas[isa].kernels || !qops::has_features(qops::kIsas[isa].needs)) --isa;
  return isa;
}
