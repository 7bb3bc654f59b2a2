// The rows of a [B, M, N] tensor as a `EpilogueWriter` needs them: dense, and at least a vector
// long.
#pragma once

#include <cstring>

#include "scratch.h"
#include "simd.h"
#include "tensor.h"

namespace qops::QOPS_ISA {

// A row that is neither goes through scratch memory.
class RowBuffer {
 public:
  explicit RowBuffer(const qops_tensor& t) : t_(t), size_(element_size(t)) {
    if (t.data && (t.strides[2] != 1 || t.sizes[2] < kVectorBytes)) {
      const int64_t bytes = round_up(t.sizes[2], kVectorBytes) * size_;
      std::memset(copy_ = scratch<uint8_t>(bytes), 0, bytes);
    }
  }

  // Null for an absent tensor.
  const uint8_t* read(int64_t batch, int64_t row) {
    for (int64_t i = 0; copy_ && i < t_.sizes[2]; ++i) {
      move(copy_ + i * size_, address(t_, batch, row, i));
    }
    return t_.data ? place(batch, row) : nullptr;
  }

  // Where to put a row before calling `write`.
  uint8_t* place(int64_t batch, int64_t row) { return copy_ ? copy_ : address(t_, batch, row, 0); }
  void write(int64_t batch, int64_t row) {
    for (int64_t i = 0; copy_ && i < t_.sizes[2]; ++i) {
      move(address(t_, batch, row, i), copy_ + i * size_);
    }
  }

 private:
  void move(uint8_t* target, const uint8_t* source) const {
    size_ == 1 ? std::memcpy(target, source, 1) : std::memcpy(target, source, 4);
  }

  const qops_tensor& t_;
  int64_t size_;
  uint8_t* copy_ = nullptr;
};

}  // namespace qops::QOPS_ISA
