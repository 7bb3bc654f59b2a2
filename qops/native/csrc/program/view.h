// A value of a program: a strided view of a buffer, which follows PyTorch's rules for layouts.
#pragma once

#include <optional>
#include <vector>

#include "kernels.h"

namespace qops {

using Sizes = std::vector<int64_t>;

// Dimensions from the outermost to the innermost.
using Order = std::vector<int64_t>;
Order default_order(size_t rank);
inline const Order kChannelsLast{0, 2, 3, 1};

// The number of elements. Fails on a negative size, or on so many that an offset could overflow.
int64_t count_of(const Sizes& sizes);

struct View {
  static View dense(const Sizes& sizes, qops_dtype dtype, const Order& order);

  int rank() const { return int(sizes.size()); }
  int64_t count() const { return count_of(sizes); }
  int64_t size(int dim) const { return sizes[dim < 0 ? dim + rank() : dim]; }

  // Whether the view has these strides, ignoring dimensions of size 1. An empty view matches any.
  bool has_strides(const Sizes& others) const;
  bool has_order(const Order& order) const;
  // Whether both views are the same elements of the same memory.
  bool is(const View& other) const;

  // Whether PyTorch's `suggest_memory_format` would say channels-last.
  bool looks_channels_last() const;
  // A dense view with the strides that `torch.empty_like` would choose.
  View like(qops_dtype dtype) const;

  bool broadcasts_to(const Sizes& shape) const;
  View expanded(const Sizes& shape) const;
  View sliced(int dim, int64_t start, int64_t length, int64_t step = 1) const;
  View permuted(const Order& dims) const;
  std::optional<View> viewed(const Sizes& shape) const;  // Empty if a copy is needed.

  // The first four dimensions as a kernel argument, with scale 1 and the dtype's full range.
  qops_tensor tensor() const;

  Sizes sizes, strides;
  qops_dtype dtype = QOPS_OTHER_DTYPE;
  qops_place place = {};
  const void* data = nullptr;  // Set for a constant, which has no buffer.
  int64_t integer = 0;         // Set for a value that is an integer, and not a tensor.
};

// The shape that both broadcast to, if any.
std::optional<Sizes> broadcast(const Sizes& a, const Sizes& b);

}  // namespace qops
