#include "weight_cache.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <new>

struct qops_weight_cache {
  struct Entry {
    qops::PackedKey key;
    std::shared_ptr<void> packed;
  };
  std::array<Entry, 4> entries{};  // Newest first.
};

qops_weight_cache* qops_weight_cache_new() { return new (std::nothrow) qops_weight_cache; }

void qops_weight_cache_delete(qops_weight_cache* cache) { delete cache; }

namespace qops {
namespace {

// One for all caches, so that a fork can wait for it: a child would inherit a held lock for ever.
std::mutex mutex;
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

std::shared_ptr<void> find_packed(qops_weight_cache& cache, PackedKey key) {
  const std::lock_guard lock(mutex);
  for (const auto& entry : cache.entries) {
    if (entry.key.layout == key.layout && entry.key.content == key.content) return entry.packed;
  }
  return nullptr;
}

std::shared_ptr<void> allocate_packed(int64_t bytes) {
  static constexpr std::align_val_t kLine{64};
  return {operator new(bytes, kLine), [](void* packed) { operator delete(packed, kLine); }};
}

void keep_packed(qops_weight_cache& cache, PackedKey key, std::shared_ptr<void> packed) {
  const std::lock_guard lock(mutex);
  const auto same_layout = [&](const auto& entry) { return entry.key.layout == key.layout; };
  const auto replaced = std::find_if(cache.entries.begin(), cache.entries.end() - 1, same_layout);
  std::move_backward(cache.entries.begin(), replaced, replaced + 1);
  cache.entries[0] = {key, std::move(packed)};
}

}  // namespace qops
