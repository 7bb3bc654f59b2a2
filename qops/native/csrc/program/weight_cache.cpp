#include "weight_cache.h"

#include <algorithm>
#include <new>

#include "lock.h"
#include "qops.h"

qops_weight_cache* qops_weight_cache_new() { return new (std::nothrow) qops_weight_cache; }

void qops_weight_cache_delete(qops_weight_cache* cache) { delete cache; }

// Returns the entry with this layout, or else the oldest entry, which is the one to evict.
qops_weight_cache::Entry* qops_weight_cache::find(uint64_t layout) {
  return std::find_if(entries_.data(), &entries_.back(),
                      [=](const Entry& entry) { return entry.layout == layout; });
}

std::shared_ptr<void> qops_weight_cache::get(uint64_t layout, uint64_t content, int64_t bytes,
                                             const std::function<void(void*)>& pack) {
  std::shared_ptr<void> packed;
  {
    const qops::Lock lock;
    if (Entry& entry = *find(layout); entry.layout == layout) {
      if (!content) return nullptr;
      if (entry.content == content) return entry.packed;
      if (!entry.content) packed = std::move(entry.packed);
    }
  }
  static constexpr std::align_val_t kLine{64};
  if (!packed) packed = {operator new(bytes, kLine), [](void* p) { operator delete(p, kLine); }};
  if (content) pack(packed.get());

  const qops::Lock lock;
  Entry* const replaced = find(layout);
  std::move_backward(entries_.data(), replaced, replaced + 1);
  entries_[0] = {layout, content, packed};
  return content ? packed : nullptr;
}
