// Loops over strided memory, described as data.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "tensor.h"

namespace qops::QOPS_ISA {

// One loop, with the stride of each of the tensors that it walks.
template <int kTensors>
struct Axis {
  int64_t size;
  int64_t strides[kTensors];
};

// A nest of loops, the innermost first.
template <int kTensors>
class Axes {
 public:
  // A pixel shuffle has six axes, and `BlockCopy` adds one for the bytes of an element.
  static constexpr int kCapacity = 7;

  Axes() = default;
  Axes(std::initializer_list<Axis<kTensors>> axes) {
    for (const auto& axis : axes) push_back(axis);
  }

  int rank() const { return rank_; }
  Axis<kTensors>* begin() { return axes_; }
  Axis<kTensors>* end() { return axes_ + rank_; }
  const Axis<kTensors>* begin() const { return axes_; }
  const Axis<kTensors>* end() const { return axes_ + rank_; }
  Axis<kTensors>& operator[](int i) { return axes_[i]; }
  const Axis<kTensors>& operator[](int i) const { return axes_[i]; }

  void push_back(const Axis<kTensors>& axis) { axes_[rank_++] = axis; }
  Axis<kTensors> remove(int i) {
    const Axis<kTensors> axis = axes_[i];
    for (--rank_; i < rank_; ++i) axes_[i] = axes_[i + 1];
    return axis;
  }

  int64_t count() const {
    int64_t count = 1;
    for (const auto& axis : *this) count *= axis.size;
    return count;
  }

  // Returns the same loops sorted by the strides of `tensor`. Loops of size 1 are dropped, and
  // neighbours are merged where they are contiguous in every tensor. At least one loop remains.
  Axes simplified(int tensor) const {
    Axes rest = *this, result;
    while (rest.rank()) {
      const auto* next = std::min_element(rest.begin(), rest.end(), [=](auto& a, auto& b) {
        return a.strides[tensor] < b.strides[tensor];
      });
      const Axis<kTensors> axis = rest.remove(int(next - rest.begin()));
      if (axis.size > 1 && !(result.rank() && join(result.end()[-1], axis))) result.push_back(axis);
    }
    if (!result.rank()) result.push_back({1, {}});
    return result;
  }

  // Lists one tensor's offset at each of the `count()` points.
  void list_offsets(int tensor, int64_t* offsets) const {
    int64_t listed = 1;
    offsets[0] = 0;
    for (const auto& axis : *this) {
      const int64_t stride = axis.strides[tensor];
      for (int64_t j = 0; j < listed; ++j) {
        const int64_t first = offsets[j];
        for (int64_t i = 1; i < axis.size; ++i) offsets[i * listed + j] = first + i * stride;
      }
      listed *= axis.size;
    }
  }

 private:
  static bool join(Axis<kTensors>& inner, const Axis<kTensors>& outer) {
    for (int t = 0; t < kTensors; ++t) {
      if (outer.strides[t] != inner.strides[t] * inner.size) return false;
    }
    inner.size *= outer.size;
    return true;
  }

  Axis<kTensors> axes_[kCapacity] = {};
  int rank_ = 0;
};

// Cuts 0..size into pieces of one length, near `wanted`, so that one plan serves them all. The last
// piece moves back to fit, and may overlap its neighbour. Two threads may then store to the same
// address, so a kernel must store only final results there.
struct Split {
  Split() = default;
  Split(int64_t size, int64_t wanted)
      : size(size), length(ceil_div(size, ceil_div(size, std::max<int64_t>(wanted, 1)))) {
    // Prefer short pieces that divide `size`, since their overlap would repeat much of the work.
    // Long pieces are rounded up so that they start aligned.
    while (length < 8 && size > length && size < 32 && int(size) % int(length)) --length;
    if (length >= 64) length = std::min(size, round_up(length, length >= 128 ? 64 : 16));
    count = ceil_div(size, length);
  }

  int64_t start(int64_t piece) const { return std::min(piece * length, size - length); }

  int64_t size = 1, length = 1, count = 1;
};

}  // namespace qops::QOPS_ISA
