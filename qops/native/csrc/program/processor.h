// Detects the processor's features and the size of physical memory.
#pragma once

#include <cstdint>

namespace qops {

enum Feature : uint32_t {
  kAvx2 = 1 << 0,    // With FMA.
  kAvx512 = 1 << 1,  // F, BW, DQ and VL.
  kAvxVnni = 1 << 2,
  kAvx512Vnni = 1 << 3,
  kAmx = 1 << 4,
  kNeonDot = 1 << 5,
  kNeonI8mm = 1 << 6,
};

// Whether every `Feature` in this bit mask can be used.
bool has_features(uint32_t features);

double physical_memory_bytes();

}  // namespace qops
