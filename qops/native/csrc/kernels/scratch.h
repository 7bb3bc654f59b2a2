// A kernel's working memory, taken from a stack that outlives it, so that it allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace qops {

// Aligned to a cache line. The contents are unspecified.
void* take_scratch(size_t bytes);

// Gives back all the scratch that this thread takes while it lives.
class ScratchScope {
 public:
  ScratchScope();
  ~ScratchScope();
  ScratchScope(const ScratchScope&) = delete;

 private:
  size_t block_, used_;
};

// Ask for a tile or a row, not for a tensor.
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

// For memory that is asked for again and again within one scope.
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

// For a `std::vector` that ends before its scope does.
template <typename T>
struct ScratchAllocator {
  using value_type = T;
  T* allocate(size_t count) { return scratch<T>(int64_t(count)); }
  void deallocate(T*, size_t) {}
  bool operator==(const ScratchAllocator&) const { return true; }
  bool operator!=(const ScratchAllocator&) const { return false; }
};

}  // namespace qops
