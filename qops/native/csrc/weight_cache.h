// What the kernels do with a weight cache. Any number of threads may call at once.
#pragma once

#include <cstdint>
#include <memory>

#include "qops.h"

namespace qops {

struct PackedKey {
  uint64_t layout;   // A hash of everything but the codes that decides the packed bytes.
  uint64_t content;  // The codes' fingerprint.
};

// Null if the cache holds no such copy.
std::shared_ptr<void> find_packed(qops_weight_cache& cache, PackedKey key);

// Aligned to a cache line.
std::shared_ptr<void> allocate_packed(int64_t bytes);

// Replaces the copy of the same layout, or else the oldest. Its readers keep it alive.
void keep_packed(qops_weight_cache& cache, PackedKey key, std::shared_ptr<void> packed);

}  // namespace qops
