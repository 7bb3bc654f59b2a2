#include "view.h"

#include <algorithm>
#include <numeric>

#include "error.h"
#include "program.h"

namespace qops {

Order default_order(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

int64_t count_of(const Sizes& sizes) {
  double room = 1;
  int64_t count = 1;
  for (const int64_t size : sizes) {
    expect(size >= 0, "a size is negative");
    if ((room *= double(std::max<int64_t>(size, 1))) > 0x1p56 || size > int64_t{1} << 40) {
      fail(QOPS_OUT_OF_MEMORY, "a tensor is too large for any memory");
    }
    count *= size;
  }
  return count;
}

View View::dense(const Sizes& sizes, qops_dtype dtype, const Order& order) {
  count_of(sizes);
  expect(order.size() == sizes.size(), "a dim order does not fit the number of dimensions");
  View view{sizes, sizes, dtype};
  for (int64_t i = view.rank() - 1, stride = 1; i >= 0; --i) {
    view.strides[order[i]] = stride;
    stride *= std::max<int64_t>(sizes[order[i]], 1);
  }
  return view;
}

bool View::has_strides(const Sizes& others) const {
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != others[dim]) return !count();
  }
  return true;
}

bool View::has_order(const Order& order) const {
  return has_strides(dense(sizes, dtype, order).strides);
}

bool View::is(const View& other) const {
  return sizes == other.sizes && has_strides(other.strides) && data == other.data &&
         place.buffer == other.place.buffer && place.offset == other.place.offset;
}

bool View::looks_channels_last() const {
  if (rank() != 4 || !strides[1] || !count()) return false;
  int64_t least = 0;
  for (const int dim : {1, 3, 2, 0}) {
    if (strides[dim] < least || (dim == 0 && least == strides[1])) return false;
    least = strides[dim] * sizes[dim];
  }
  return true;
}

View View::like(qops_dtype type) const {
  // Order the dimensions by stride with an insertion sort. As in PyTorch, a broadcast dimension
  // (stride 0) is left out of the comparisons.
  Order order = default_order(rank());
  for (int i = rank() - 2; i >= 0; --i) {
    for (int outer = i, inner = i + 1; inner < rank(); ++inner) {
      const int64_t a = order[outer], b = order[inner];
      if (!strides[a] || !strides[b]) continue;
      if (strides[a] > strides[b]) break;
      if (strides[a] < strides[b] || sizes[a] < sizes[b])
        std::swap(order[outer], order[inner]), outer = inner;
    }
  }
  View result = dense(sizes, type, order);
  if (has_strides(result.strides)) result.strides = strides;
  return result;
}

bool View::broadcasts_to(const Sizes& shape) const { return broadcast(sizes, shape) == shape; }

View View::expanded(const Sizes& shape) const {
  View result = *this;
  result.sizes = shape;
  result.strides.insert(result.strides.begin(), shape.size() - rank(), 0);
  for (int back = 1; back <= rank(); ++back) {
    if (size(-back) != result.size(-back)) result.strides.end()[-back] = 0;
  }
  return result;
}

View View::sliced(int dim, int64_t start, int64_t length, int64_t step) const {
  View result = *this;
  if (length && count()) result.place.offset += start * strides[dim] * element_size(dtype);
  result.sizes[dim] = length;
  if (length > 1) result.strides[dim] *= step;
  return result;
}

View View::permuted(const Order& dims) const {
  View result = *this;
  for (int i = 0; i < rank(); ++i)
    result.sizes[i] = sizes[dims[i]], result.strides[i] = strides[dims[i]];
  return result;
}

std::optional<View> View::viewed(const Sizes& shape) const {
  View result = dense(shape, dtype, default_order(shape.size()));
  result.place = place, result.data = data;
  if (count() <= 1) return result;
  // From the innermost dimension out, merge old dimensions until the next new size divides the
  // elements that are `left`. Merging needs evenly spaced elements, or else the reshape must copy.
  int from = rank(), to = result.rank();
  for (int64_t left = 1, stride = 1; to--;) {
    while (left % shape[to]) {
      if (sizes[--from] == 1) continue;
      if (left == 1) stride = strides[from];
      if (strides[from] != stride * left) return std::nullopt;
      left *= sizes[from];
    }
    result.strides[to] = stride;
    left /= shape[to], stride *= shape[to];
  }
  return result;
}

qops_tensor View::tensor() const {
  qops_tensor t{const_cast<void*>(data), {1, 1, 1, 1}};
  std::copy_n(sizes.begin(), std::min(rank(), 4), t.sizes);
  std::copy_n(strides.begin(), std::min(rank(), 4), t.strides);
  t.scale.value = 1, t.dtype = dtype, t.place = place;
  if (dtype != QOPS_FLOAT32) t.qmin = dtype == QOPS_INT8 ? -128 : 0, t.qmax = t.qmin + 255;
  if (dtype == QOPS_INT16) t.qmin = INT16_MIN, t.qmax = INT16_MAX;
  return t;
}

std::optional<Sizes> broadcast(const Sizes& a, const Sizes& b) {
  Sizes shape = a.size() > b.size() ? a : b;
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const int64_t left = a.end()[-back], right = b.end()[-back];
    if (left != right && left != 1 && right != 1) return std::nullopt;
    shape.end()[-back] = left == 1 ? right : left;
  }
  return shape;
}

}  // namespace qops
