// Picks the copy of a kernel that was compiled for an instruction set.
#include "kernels.h"
#include "scratch.h"

#define QOPS_DECLARE(name) void name(const Context&, const Args&);
namespace qops::portable {
QOPS_FOR_EACH_KERNEL(QOPS_DECLARE)
}
#ifdef __x86_64__
namespace qops::avx2 {
QOPS_FOR_EACH_KERNEL(QOPS_DECLARE)
}
namespace qops::avx512 {
QOPS_FOR_EACH_KERNEL(QOPS_DECLARE)
}
#define QOPS_BORROW(name) using avx512::name;
namespace qops::avx512_vnni {
QOPS_FOR_EACH_MOVEMENT(QOPS_BORROW)
QOPS_FOR_EACH_PRODUCT(QOPS_DECLARE)
}  // namespace qops::avx512_vnni
#define QOPS_COPIES(name) {portable::name, avx2::name, avx512::name, avx512_vnni::name},
#else
#define QOPS_COPIES(name) {portable::name},
#endif

qops_isa qops_best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return QOPS_PORTABLE;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return QOPS_AVX2;
  }
  return __builtin_cpu_supports("avx512vnni") ? QOPS_AVX512_VNNI : QOPS_AVX512;
#else
  return QOPS_PORTABLE;
#endif
}

void qops::launch(Kernel kernel, qops_isa isa, const Context& context, const Args& args) {
  static constexpr decltype(&portable::gemm) copies[][4] = {QOPS_FOR_EACH_KERNEL(QOPS_COPIES)};
  const ScratchScope scope;
  copies[int(kernel)][isa](context, args);
}
