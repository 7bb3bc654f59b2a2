// A kernel's working memory. It comes from a per-thread stack (a bump allocator) that is kept
// between calls, so a kernel allocates nothing once that stack has grown large enough.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace qops {

// Returns uninitialized memory, aligned to a cache line. The innermost `ScratchScope` frees it.
void* take_scratch(size_t bytes);

// On destruction, releases all the scratch memory that this thread took during the scope.
class ScratchScope {
 public:
  ScratchScope();
  ~ScratchScope();
  ScratchScope(const ScratchScope&) = delete;

 private:
  size_t block_, used_;
};

// The stack keeps its memory, so ask for the size of a tile or a row, not of a whole tensor.
template <typename T>
T* scratch(int64_t count) {
  return static_cast<T*>(take_scratch(size_t(count) * sizeof(T)));
}

template <typename T>
T* scratch_copy(const T* source, int64_t count) {
  T* const copy = count ? scratch<T>(count) : nullptr;
  std::uninitialized_copy_n(source, count, copy);
  return copy;
}

// A buffer that is requested repeatedly within one scope. It takes new scratch memory only when it
// must grow, and then loses its contents.
class Scratch {
 public:
  template <typename T>
  T* get(int64_t count) {
    const size_t bytes = size_t(count) * sizeof(T);
    if (bytes > capacity_ || !data_) data_ = take_scratch(capacity_ = bytes);
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// An allocator for a `std::vector` that is destroyed before the enclosing `ScratchScope` ends.
template <typename T>
struct ScratchAllocator {
  using value_type = T;
  T* allocate(size_t count) { return scratch<T>(int64_t(count)); }
  void deallocate(T*, size_t) {}
  bool operator==(const ScratchAllocator&) const { return true; }
  bool operator!=(const ScratchAllocator&) const { return false; }
};

}  // namespace qops
