#include "builder.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace qops {
namespace {

// Limits how deeply results nest inside cats and pads, since `place` recurses once for each level.
constexpr int kMostNesting = 256;

}  // namespace

float narrowed(const Item& number) {
  return float(std::abs(number.real) > FLT_MAX ? number.real * INFINITY : number.real);
}

// Extreme scales are excluded: dequantizing could underflow or overflow float32 and change codes.
bool keeps_codes(const Operand& x, const Operand& out) {
  for (const qops_vector* v : {&x.scale, &x.zero_point, &out.scale, &out.zero_point}) {
    if (v->data || v->place.buffer >= 0) return false;
  }
  return x.dtype == out.dtype && x.qmin == out.qmin && x.qmax == out.qmax &&
         x.scale.value == out.scale.value && x.zero_point.value == out.zero_point.value &&
         x.scale.value > 1e-30 && x.scale.value < 1e30;
}

Plan::Plan(const Program& program, const qops_options& options, const qops_value* inputs)
    : program(program), options(options) {
  Builder(*this, inputs).lower_all();
}

Operand plain(const View& view) {
  const qops_tensor t = view.tensor();
  return {view, t.scale, t.zero_point, t.qmin, t.qmax};
}

qops_tensor Operand::tensor() const {
  qops_tensor t = View::tensor();
  t.scale = scale, t.zero_point = zero_point, t.qmin = qmin, t.qmax = qmax;
  return t;
}

void Builder::lower_all() {
  homes_.resize(program().dtypes.size());
  for (const bool is_first : {true, false}) {
    is_first_pass_ = is_first;
    eager_ = std::move(values_);
    values_.assign(homes_.size(), {});
    plan_.buffers.clear(), plan_.steps.clear(), plan_.outputs.clear(), owners_.clear();
    inputs_taken_ = 0;
    for (const Node& node : program().nodes) {
      try {
        (node_ = &node)->op->lower(*this, node);
      } catch (Error& error) {
        if (!node.module.empty()) error.message += " (in " + node.module + ")";
        throw;
      }
    }
  }
}

int64_t Builder::integer(const Item& item) const {
  if (item.tag != Item::kValue) return item.integer;
  expect((*this)[item].sizes.empty(), "a size is not an integer");
  return (*this)[item].integer;
}

Sizes Builder::integers(const Item& list) const {
  Sizes sizes;
  for (const Item& item : list.items) sizes.push_back(integer(item));
  return sizes;
}

qops_vector Builder::vector(std::string_view name, const Item& tensor, int64_t channels,
                            double otherwise) const {
  if (!tensor) return {nullptr, 0, otherwise};
  const View& view = (*this)[tensor];
  const bool is_shared = view.count() == 1 && name.substr(0, 4) != "bias";
  expect(is_shared || view.sizes == Sizes{channels}, name,
         " must have one element for each channel");
  return {view.data, view.count() > 1 ? view.strides[0] : 0, 0, view.dtype, view.place};
}

qops_vector Builder::floats(std::string_view name, int64_t channels, double otherwise) const {
  const Item& tensor = (*node_)[name];
  expect(!tensor ||
             ((*this)[tensor].dtype == QOPS_FLOAT32 && (*this)[tensor].sizes == Sizes{channels}),
         name, " must be float32, with one element for each channel");
  return vector(name, tensor, channels, otherwise);
}

void Builder::read_windows(Args& args, int64_t rows) const {
  if (!(*node_)["windows"]) return;
  const Sizes w = integers((*node_)["windows"]);
  const int64_t image = w.size() == 8 ? count_of({w.begin(), w.begin() + 4}) : 0;
  expect(image && rows % image == 0, "windows do not fit the rows");
  const int64_t sides[] = {w[0] * w[1], w[2] * w[3], w[0] * w[2], w[1] * w[3]};
  for (int i = 0; i < 4; ++i) {
    expect(-sides[i] <= w[4 + i] && w[4 + i] <= sides[i], "windows roll by more than an image");
  }
  std::copy(w.begin(), w.end(), args.windows);
}

const void* Builder::keep(const void* data, size_t bytes) {
  const auto* first = static_cast<const uint8_t*>(data);
  return plan_.kept.emplace_back(first, first + bytes).data();
}

Operand Builder::operand(std::string_view name, int64_t channels) const {
  const Item* at = node_->find(name);
  Operand operand = plain((*this)[*at]);
  operand.scale = vector(std::string(name) + "'s scale", at[3], channels, at[1].real);
  operand.zero_point =
      vector(std::string(name) + "'s zero point", at[4], channels, double(at[2].integer));
  return operand;
}

Operand Builder::gained(std::string_view name, int64_t channels) const {
  const Item* at = node_->find(name);
  Operand found = operand(name, channels);
  expect(!found.zero_point.stride, name, "'s zero point must have one element");
  if (at[3]) found.scale.value = (*this)[at[3]].count() > 1 ? at[1].real : 1;
  return found;
}

qops_epilogue Builder::epilogue(int64_t channels) const {
  const Item* at = node_->find("activation");
  return {{},
          vector("slope", at[4], channels),
          qops_activation(index_in(kActivationNames, *at)),
          narrowed(at[1]),
          narrowed(at[2]),
          narrowed(at[3]),
          bool(at[4])};
}

std::optional<Operand> Builder::residual(const Sizes& shape, int64_t channels) const {
  if (!(*node_)["residual"]) return std::nullopt;
  const Operand residual = gained("residual", channels);
  expect(residual.broadcasts_to(shape), "residual does not broadcast to the result");
  return residual.with(residual.expanded(shape));
}

Order Builder::order(size_t rank, bool channels_last) const {
  if (const Item& format = (*node_)["memory_format"]) {
    channels_last = format.integer != 0;
    expect(!channels_last || (format.integer == 1 && rank == 4),
           "memory_format does not fit the shape");
  }
  return channels_last ? kChannelsLast : default_order(rank);
}

View Builder::add_buffer(Buffer::Kind kind, int64_t index, View view, int64_t owner) {
  view.place = {int64_t(plan_.buffers.size()), 0};
  plan_.buffers.push_back({kind, index, view, view.count() * element_size(view.dtype)});
  owners_.push_back(owner);
  return view;
}

const View& Builder::place(int64_t value) {
  View& view = values_[value];
  if (view.place.buffer >= 0) return view;  // Already placed, for a value nested in it.
  const Home& home = homes_[value];
  if (home.parent >= 0) {
    View part = place(home.parent);
    for (int dim = 0; dim < part.rank(); ++dim) {
      part = part.sliced(dim, home.starts[dim], home.layout.size(dim));
    }
    return view = part;
  }
  return view = add_buffer(home.output < 0 ? Buffer::kArena : Buffer::kOutput, home.output,
                           home.layout, value);
}

View Builder::result(const View& eager, bool is_movable, int64_t which) {
  Home& home = homes_[node_->result + which];
  if (is_first_pass_) home.is_movable = is_movable, home.layout = eager;
  return place(node_->result + which);
}

Operand Builder::out(const Sizes& shape, const Order& order, bool is_movable) {
  return out(View::dense(shape, qops_dtype((*node_)["out_dtype"].integer), order), is_movable);
}

Operand Builder::out(const View& eager, bool is_movable) {
  const Item* at = node_->find("out_qmin");
  const bool is_float = eager.dtype == QOPS_FLOAT32;
  return {result(eager, is_movable), vector("out's scale", at[4], 1, at[2].real),
          vector("out's zero point", at[5], 1, double(at[3].integer)),
          is_float ? 0 : int32_t(at[0].integer), is_float ? 0 : int32_t(at[1].integer)};
}

View Builder::temporary(const Sizes& shape, qops_dtype dtype, bool is_channels_last) {
  const Order order = is_channels_last ? kChannelsLast : default_order(shape.size());
  return add_buffer(Buffer::kArena, -1, View::dense(shape, dtype, order), -1);
}

View Builder::reshaped(const View& view, const Sizes& shape) {
  if (const std::optional<View> viewed = view.viewed(shape)) return *viewed;
  const View copy = temporary(view.sizes, view.dtype);
  add_pointwise(*this, plain(copy), plain(view));
  return *copy.viewed(shape);
}

View Builder::add_input(View view, bool is_frozen) {
  view = add_buffer(Buffer::kInput, inputs_taken_ - 1, view, -1);
  plan_.buffers.back().is_frozen = is_frozen;
  return view;
}

void Builder::add_output(const Item& value, const Order& order) {
  const View& view = (*this)[value];
  const View& natural = eager(value);
  const bool stays = order.empty() || natural.has_order(order);
  const View layout = stays ? natural.like(view.dtype) : View::dense(view.sizes, view.dtype, order);
  const auto index = int64_t(plan_.outputs.size());
  plan_.outputs.push_back(layout);

  // Have the producer write straight into the output if it can. Otherwise add a copy.
  Home& home = homes_[value.integer];
  const bool is_result = view.place.buffer >= 0 && owners_[view.place.buffer] == value.integer;
  if (is_first_pass_ && is_result && home.output < 0 && (stays || home.is_movable)) {
    home.output = index, home.parent = -1, home.layout = layout;
  }
  if (home.output != index) {
    add_pointwise(*this, plain(add_buffer(Buffer::kOutput, index, layout, -1)), plain(view));
  }
}

const View* Builder::movable_whole(const View& view) const {
  const int64_t owner = is_first_pass_ && view.place.buffer >= 0 ? owners_[view.place.buffer] : -1;
  if (owner < 0) return nullptr;
  const Home& home = homes_[owner];
  const bool is_free = home.output < 0 && home.parent < 0 && home.depth < kMostNesting;
  return home.is_movable && is_free ? &values_[owner] : nullptr;
}

void Builder::move_into_result(const View& view, const Sizes& starts) {
  Home &part = homes_[owners_[view.place.buffer]], &whole = homes_[node_->result];
  part.parent = node_->result, part.starts = starts;
  whole.depth = std::max(whole.depth, part.depth + 1);
}

Step* Builder::add(Kernel kernel, const Args& args, bool is_local) {
  if (std::count(args.out.sizes, args.out.sizes + 4, 0)) return nullptr;
  return &plan_.steps.emplace_back(Step{node_, kernel, args, is_local});
}

}  // namespace qops
