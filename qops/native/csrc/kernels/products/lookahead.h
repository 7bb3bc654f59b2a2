// A queue of memory regions to prefetch. A compute loop takes a piece at a time and prefetches it
// between its multiply-adds, since a burst of prefetches would stall just as the reads would.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tensor.h"

namespace qops::QOPS_ISA::products {

constexpr int64_t kLineBytes = 64;

class Lookahead {
 public:
  void add(const void* first, int64_t bytes) { add_rows(first, bytes, 1, 0); }

  // Queues rows `top..bottom` and columns `left..right` of a channels-last image, clipped to its
  // bounds. A tensor in any other layout is ignored.
  void add(const qops_tensor& t, int64_t image, int64_t top, int64_t bottom, int64_t left,
           int64_t right) {
    top = std::max<int64_t>(top, 0), bottom = std::min(bottom, t.sizes[2]);
    left = std::max<int64_t>(left, 0), right = std::min(right, t.sizes[3]);
    if (!t.data || t.strides[1] != 1 || image >= t.sizes[0] || top >= bottom || left >= right)
      return;
    add_rows(address(t, image, 0, top, left), (right - left) * t.strides[3] * element_size(t),
             bottom - top, t.strides[2] * element_size(t));
  }

  // Returns the start of the next `bytes` bytes to prefetch, or null once the queue is empty. The
  // piece may reach past the end of a row.
  const uint8_t* take(int64_t bytes) {
    if (next_ == count_) return nullptr;
    Rows& rows = regions_[next_];
    const uint8_t* piece = rows.first + taken_;
    if ((taken_ += bytes) >= rows.bytes) {
      taken_ = 0;
      --rows.count ? void(rows.first += rows.stride) : void(++next_);
    }
    return piece;
  }

 private:
  struct Rows {
    const uint8_t* first;
    int64_t bytes, count, stride;
  };

  void add_rows(const void* first, int64_t bytes, int64_t count, int64_t stride) {
    if (stride == bytes) bytes *= count, count = 1;
    if (count_ == kMostRegions) return;
    regions_[count_++] = {static_cast<const uint8_t*>(first), bytes, count, stride};
  }

  static constexpr int kMostRegions = 6;
  Rows regions_[kMostRegions];
  int count_ = 0, next_ = 0;
  int64_t taken_ = 0;
};

}  // namespace qops::QOPS_ISA::products
