// Working memory that a thread keeps, so that a repeated call allocates nothing.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace qops::QOPS_ISA {

// Declare one `thread_local`. It never shrinks, so ask for a tile or a row, not for a tensor.
class Scratch {
 public:
  // Aligned to a cache line. The contents are unspecified.
  template <typename T>
  T* get(int64_t count) {
    const size_t bytes = size_t(count) * sizeof(T);
    if (bytes > capacity_ || !lines_) {
      lines_.reset(new Line[bytes / sizeof(Line) + 1]);
      capacity_ = bytes;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

}  // namespace qops::QOPS_ISA
