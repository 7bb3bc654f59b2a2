// The C entry points: each picks the copy of its kernel that was compiled for the caller's ISA.
#include <new>

#include "qops.h"

#define QOPS_DECLARE(name) void name(const qops_context&, const qops_##name##_args&);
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
#define QOPS_COPIES(name) \
  {qops::portable::name, qops::avx2::name, qops::avx512::name, qops::avx512_vnni::name}
#else
#define QOPS_COPIES(name) {qops::portable::name}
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

#define QOPS_DEFINE(name)                                                                \
  qops_status qops_##name(const qops_context* context, const qops_##name##_args* args) { \
    static constexpr decltype(&qops::portable::name) copies[] = QOPS_COPIES(name);       \
    if (unsigned(context->isa) > unsigned(qops_best_isa())) return QOPS_UNSUPPORTED_ISA; \
    try {                                                                                \
      copies[context->isa](*context, *args);                                             \
    } catch (const std::bad_alloc&) {                                                    \
      return QOPS_OUT_OF_MEMORY;                                                         \
    }                                                                                    \
    return QOPS_OK;                                                                      \
  }
QOPS_FOR_EACH_KERNEL(QOPS_DEFINE)
