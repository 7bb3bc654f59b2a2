#include "processor.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <unistd.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace qops {
namespace {

[[maybe_unused]] bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

#if defined(__x86_64__)

// The CPUID bits are from Intel's manual. An instruction set is usable only if the operating system
// also saves its registers, which XGETBV reports.
uint32_t detect() {
  const auto cpuid = [](unsigned leaf, unsigned subleaf) {
    struct {
      unsigned a, b, c, d;
    } r{};
    __get_cpuid_count(leaf, subleaf, &r.a, &r.b, &r.c, &r.d);
    return r;
  };
  if (!has_all(cpuid(1, 0).c, 1 << 12 | 1 << 27 | 1 << 28)) return 0;  // FMA, XGETBV and AVX.
  uint32_t saved, high;
  asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  const auto seven = cpuid(7, 0);
  return kAvx2 * (has_all(saved, 0x6) && has_all(seven.b, 1 << 5)) |
         kAvx512 * (has_all(saved, 0xe0) && has_all(seven.b, 3u << 16 | 3u << 30)) |
         kAvxVnni * (seven.a >= 1 && has_all(cpuid(7, 1).a, 1 << 4)) |
         kAvx512Vnni * has_all(seven.c, 1 << 11) |
         kAmx * (has_all(saved, 3 << 17) && has_all(seven.d, 3 << 24));
}

#elif defined(__aarch64__) && defined(__linux__)

// Older headers lack the names HWCAP_ASIMDDP and HWCAP2_I8MM.
uint32_t detect() {
  return kNeonDot * has_all(getauxval(AT_HWCAP), 1 << 20) |
         kNeonI8mm * has_all(getauxval(AT_HWCAP2), 1 << 13);
}

#elif defined(__aarch64__) && defined(__APPLE__)

uint32_t detect() {
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, nullptr, 0) && value;
  };
  return kNeonDot * has("hw.optional.arm.FEAT_DotProd") |
         kNeonI8mm * has("hw.optional.arm.FEAT_I8MM");
}

#else

uint32_t detect() { return 0; }

#endif

// Linux lets a process use AMX's tile registers only once it has asked for permission.
bool may_use_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool is_granted = !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
  return is_granted;
#else
  return true;
#endif
}

}  // namespace

bool has_features(uint32_t features) {
  static const uint32_t present = detect();
  return has_all(present, features) && (!(features & kAmx) || may_use_tiles());
}

double physical_memory_bytes() {
#ifdef _WIN32
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return double(status.ullTotalPhys);
#else
  return double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE));
#endif
}

}  // namespace qops
