#include <algorithm>

#include "builder.h"

namespace qops {
namespace {

// Coalesces the dimensions of views of one shape, wherever the strides of all of them allow. The
// result's innermost dimension comes first and the rest follow longest first, since the kernel
// takes the first four and outer loops take the others.
std::vector<Loop> merged(const std::array<std::optional<View>, 5>& views) {
  const View& out = *views[0];
  Order order = default_order(out.rank());
  std::sort(order.begin(), order.end(),
            [&](auto a, auto b) { return out.strides[a] < out.strides[b]; });
  std::vector<Loop> loops;
  for (const int64_t dim : order) {
    Loop loop{out.sizes[dim], {}};
    bool joins = !loops.empty();
    for (int t = 0; t < 5; ++t) {
      loop.strides[t] = views[t] ? views[t]->strides[dim] : 0;
      joins = joins && loop.strides[t] == loops.back().strides[t] * loops.back().size;
    }
    if (joins) loops.back().size *= loop.size;
    if (!joins && loop.size > 1) loops.push_back(loop);
  }
  loops.resize(std::max<size_t>(loops.size(), 4), {1, {}});
  std::sort(loops.begin() + 1, loops.end(), [](auto& a, auto& b) { return a.size > b.size; });
  return loops;
}

}  // namespace

Step* add_pointwise(Builder& b, const Operand& out, const Operand& x, const qops_epilogue& epilogue,
                    const std::optional<Operand>& factor, const std::optional<Operand>& residual,
                    const std::optional<View>& slope) {
  if (!out.count()) return nullptr;
  expect(x.dtype <= QOPS_FLOAT32 || x.dtype == QOPS_INT16,
         "only int8, uint8, int16 and float32 tensors can be copied");
  Args args;
  args.epilogue = epilogue;
  const auto tensors = tensors_of(args);
  const std::optional<Operand> operands[] = {
      out, x, factor, slope ? std::optional(plain(*slope)) : std::nullopt, residual};
  std::array<std::optional<View>, 5> views;
  for (int t = 0; t < 5; ++t) {
    if (!operands[t]) continue;
    views[t] = operands[t]->expanded(out.sizes);
    *tensors[t] = operands[t]->with(*views[t]).tensor();
  }
  std::vector<Loop> loops;
  if (out.rank() > 4) {
    loops = merged(views);
    for (int t = 0; t < 5; ++t) {
      for (int i = 0; i < 4; ++i)
        tensors[t]->sizes[i] = loops[i].size, tensors[t]->strides[i] = loops[i].strides[t];
    }
    loops.erase(loops.begin(), loops.begin() + 4);
  }
  Step* step = b.add(Kernel::pointwise, args, out.rank() == 4);
  step->loops = loops;
  return step;
}

void ops::pointwise(Builder& b, const Node& node) {
  Sizes shape;
  for (const char* name : {"x", "factor", "residual"}) {
    const std::optional<Sizes> wider = node[name] ? broadcast(shape, b[node[name]].sizes) : shape;
    expect(wider.has_value(), name, " must broadcast with x");
    shape = *wider;
  }
  const auto dtype = qops_dtype(node["out_dtype"].integer);
  View layout = View::dense(shape, dtype, b.order(shape.size(), false));
  for (const char* name : {"residual", "factor", "x"}) {
    if (!node["memory_format"] && node[name] && b[node[name]].sizes == shape) {
      layout = b.eager(node[name]).like(dtype);
    }
  }

  qops_epilogue epilogue = b.epilogue(shape.size() > 1 ? shape[1] : 1);
  epilogue.slope = {};
  std::optional<View> slope;
  if (node["slope"]) {
    Sizes along(shape.size(), 1);
    if (shape.size() > 1) along[1] = b[node["slope"]].count();
    slope = b.reshaped(b[node["slope"]], along);
  }
  add_pointwise(b, b.out(layout, true), b.operand("x"), epilogue,
                node["factor"] ? std::optional(b.operand("factor")) : std::nullopt,
                b.residual(shape), slope);
}

void ops::lookup(Builder& b, const Node& node) {
  const View& codes = b[node["codes"]];
  const auto dtype = qops_dtype(node["out_dtype"].integer);
  expect(holds_codes(codes.dtype) && holds_codes(dtype),
         "codes and dtype must be int8, uint8 or int16");
  const auto count = [](qops_dtype each) { return each == QOPS_INT16 ? 65536 : 256; };
  const auto lowest = [&](qops_dtype each) { return each == QOPS_UINT8 ? 0 : -count(each) / 2; };
  const Item& entries = node["table"];
  expect(entries.items.size() == size_t(count(codes.dtype)), "table must hold one entry per code");
  const int size = dtype == QOPS_INT16 ? 2 : 1;
  std::vector<uint8_t> table(entries.items.size() * size);
  for (int i = 0; i < count(codes.dtype); ++i) {
    const int64_t entry = entries[i].integer, low = lowest(dtype);
    expect(entry >= low && entry < low + count(dtype), "table does not fit dtype");
    // The node lists entries from the lowest code up, but the kernel indexes by the stored bits.
    const int place = i ^ -lowest(codes.dtype);
    for (int byte = 0; byte < size; ++byte) table[place * size + byte] = uint8_t(entry >> 8 * byte);
  }
  const View layout = node["memory_format"]
                          ? View::dense(codes.sizes, dtype, b.order(codes.rank(), false))
                          : b.eager(node["codes"]).like(dtype);
  qops_epilogue epilogue;
  epilogue.table = static_cast<const uint8_t*>(b.keep(table.data(), table.size()));
  add_pointwise(b, b.out(layout, true), plain(codes), epilogue);
}

}  // namespace qops
