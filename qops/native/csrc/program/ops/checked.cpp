// The node `checked`, which passes a model's input on unless it holds NaN or is far out of range.
#include <algorithm>

#include "builder.h"

namespace qops {
namespace {

// Counts in lanes, so that the compiler vectorizes the loop for a dense `x`.
template <typename T>
bool is_within(const qops_tensor& x, float low, float high) {
  constexpr int kLanes = 16;
  const T* data = static_cast<const T*>(x.data);
  const auto keeps = [=](float value) { return int32_t(low <= value) & int32_t(value <= high); };
  int32_t kept[kLanes];
  std::fill_n(kept, kLanes, 1);
  int64_t i = 0;
  for (; x.strides[0] == 1 && i + kLanes <= x.sizes[0]; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) kept[lane] &= keeps(data[i + lane]);
  }
  for (; i < x.sizes[0]; ++i) kept[0] &= keeps(data[i * x.strides[0]]);
  return !std::count(kept, kept + kLanes, 0);
}

}  // namespace

void ops::checked(Builder& b, const Node& node) {
  const View x = b[node["x"]];
  expect(x.dtype == QOPS_FLOAT32 || x.dtype == QOPS_UINT8, "x must be float32 or uint8");
  // In the order of its strides, a dense tensor of any layout flattens with no copy.
  Order order = default_order(x.rank());
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t i, int64_t j) { return x.strides[i] > x.strides[j]; });
  Args args;
  args.x = args.out = b.reshaped(x.permuted(order), {x.count()}).tensor();
  if (Step* step = b.add(Kernel::pointwise, args, false)) step->only_checks = true;
  b.define(x);
}

void check_values(const Node& node, const qops_tensor& x) {
  const auto within = x.dtype == QOPS_FLOAT32 ? is_within<float> : is_within<uint8_t>;
  expect(within(x, narrowed(node["low"]), narrowed(node["high"])), node["fault"].text);
}

}  // namespace qops
