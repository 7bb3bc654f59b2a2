// Access to the rows of a [B, M, N] tensor in the form that `EpilogueWriter` needs: dense, and with
// room for at least `kVectorBytes` elements.
#pragma once

#include <cstring>

#include "scratch.h"
#include "simd.h"
#include "tensor.h"

namespace qops::QOPS_ISA {

// Strided or short rows are copied through scratch memory, and all others are used in place.
class RowBuffer {
 public:
  explicit RowBuffer(const qops_tensor& t) : t_(t), size_(element_size(t)) {
    if (t.data && (t.strides[2] != 1 || t.sizes[2] < kVectorBytes)) {
      const int64_t bytes = round_up(t.sizes[2], kVectorBytes) * size_;
      std::memset(copy_ = scratch<uint8_t>(bytes), 0, bytes);
    }
  }

  // Returns null if the tensor is absent.
  const uint8_t* read(int64_t batch, int64_t row) {
    if (copy_) move(copy_, 1, address(t_, batch, row, 0), t_.strides[2]);
    return t_.data ? place(batch, row) : nullptr;
  }

  // Where to put a row before calling `write`.
  uint8_t* place(int64_t batch, int64_t row) { return copy_ ? copy_ : address(t_, batch, row, 0); }
  void write(int64_t batch, int64_t row) {
    if (copy_) move(address(t_, batch, row, 0), t_.strides[2], copy_, 1);
  }

 private:
  void move(uint8_t* target, int64_t target_stride, const uint8_t* source,
            int64_t source_stride) const {
    const int64_t count = t_.sizes[2], size = size_;
    if (t_.strides[2] == 1) return void(std::memcpy(target, source, count * size));
    for (int64_t i = 0; i < count; ++i) {
      uint8_t* to = target + i * target_stride * size;
      const uint8_t* from = source + i * source_stride * size;
      // With a constant size, each memcpy compiles to a single move.
      size == 1   ? std::memcpy(to, from, 1)
      : size == 2 ? std::memcpy(to, from, 2)
                  : std::memcpy(to, from, 4);
    }
  }

  const qops_tensor& t_;
  int64_t size_;
  uint8_t* copy_ = nullptr;
};

}  // namespace qops::QOPS_ISA
