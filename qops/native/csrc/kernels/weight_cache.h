// The packed copies of one weight. Any number of threads may use a cache at once.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>

struct qops_weight_cache {
  // The copy in `layout` of the weight whose fingerprint is `content`. If there is none, `pack`
  // fills `bytes` bytes, which then replace the copy of that layout or else the oldest. Its readers
  // keep a copy alive. A `content` of 0 only reserves the memory, and gives null.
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
