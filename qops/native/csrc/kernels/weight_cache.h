// The packed copies of one weight. Any number of threads may use a cache at once.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>

struct qops_weight_cache {
  // Returns the weight packed in `layout`, where `content` is the weight's fingerprint. On a miss,
  // `pack` fills `bytes` bytes, which replace the entry with that layout or else the oldest entry.
  // An evicted copy lives on while callers hold it. A `content` of 0 only reserves the memory, and
  // returns null.
  std::shared_ptr<void> get(uint64_t layout, uint64_t content, int64_t bytes,
                            const std::function<void(void*)>& pack);

 private:
  struct Entry {
    uint64_t layout = 0, content = 0;
    std::shared_ptr<void> packed;
  };

  Entry* find(uint64_t layout);

  std::array<Entry, 8> entries_;  // Newest first.
};
