// What an op's code in ops/ uses to turn a node into steps.
//
// The nodes are lowered twice. The first pass gives each value the layout that eager PyTorch would,
// and learns which values belong in an output or a cat. The second writes them there directly.
#pragma once

#include "error.h"
#include "plan.h"

namespace qops {

// A view with the parameters of its codes.
struct Operand : View {
  Operand with(const View& view) const { return {view, scale, zero_point, qmin, qmax}; }
  qops_tensor tensor() const;

  qops_vector scale = {}, zero_point = {};
  int32_t qmin = 0, qmax = 0;
};

// With a scale of 1.
Operand plain(const View& view);

// Whether requantizing from one to the other is known to change no code.
bool keeps_codes(const Operand& x, const Operand& out);

// A number beyond float32 becomes an infinity.
float narrowed(const Item& number);

class Builder {
 public:
  Builder(Plan& plan, const qops_value* inputs) : plan_(plan), inputs_(inputs) {}
  void lower_all();

  const Program& program() const { return plan_.program; }
  const View& operator[](const Item& value) const { return values_[value.integer]; }
  // The layout that eager PyTorch would give it.
  const View& eager(const Item& value) const {
    return (is_first_pass_ ? values_ : eager_)[value.integer];
  }
  int64_t integer(const Item& item) const;
  Sizes integers(const Item& list) const;

  // A tensor of one element or one for each channel, or else the number `otherwise`.
  qops_vector vector(std::string_view name, const Item& tensor, int64_t channels,
                     double otherwise = 0) const;
  // The argument `name`, which is float32 with one element for each channel, or else `otherwise`.
  qops_vector floats(std::string_view name, int64_t channels, double otherwise) const;
  // The argument `windows`, for a dense result of so many rows.
  void read_windows(Args& args, int64_t rows) const;
  // A copy that lasts as long as the plan.
  const void* keep(const void* data, size_t bytes);
  // The argument `name`, with those that hold its scale and zero point.
  Operand operand(std::string_view name, int64_t channels = 1) const;
  // One whose tensor of scales, if it has several, multiplies the number in `scale.value`.
  Operand gained(std::string_view name, int64_t channels) const;
  // With the residual still to be set, since each op has its own view of it.
  qops_epilogue epilogue(int64_t channels) const;
  std::optional<Operand> residual(const Sizes& shape, int64_t channels = 1) const;
  // The order that the argument `memory_format` asks for, or else the one given.
  Order order(size_t rank, bool channels_last) const;

  // Makes room for a result in the layout `eager`. One that `is_movable` may get any other.
  View result(const View& eager, bool is_movable, int64_t which = 0);
  // The same, with the dtype and the parameters that the node gives for `out`.
  Operand out(const Sizes& shape, const Order& order, bool is_movable = true);
  Operand out(const View& eager, bool is_movable);
  void define(const View& view) { values_[node_->result] = view; }
  View temporary(const Sizes& shape, qops_dtype dtype, bool is_channels_last = false);
  View reshaped(const View& view, const Sizes& shape);

  const qops_value& take_input() { return inputs_[inputs_taken_++]; }
  View add_input(View view, bool is_frozen);
  void add_output(const Item& value, const Order& order);
  // The result that `view` is a part of, if it may still be moved.
  const View* movable_whole(const View& view) const;
  // Moves that result into this node's own, from the indices `starts` on.
  void move_into_result(const View& view, const Sizes& starts);

  // Null if the result is empty, so that there is nothing to do.
  Step* add(Kernel kernel, const Args& args, bool is_local);

 private:
  // Where a result is written: into an output, or into part of another value.
  struct Home {
    bool is_movable = false;
    int64_t output = -1, parent = -1;
    Sizes starts = {};
    int depth = 0;
    View layout = {};
  };

  View add_buffer(Buffer::Kind kind, int64_t index, View view, int64_t owner);
  const View& place(int64_t value);

  Plan& plan_;
  const qops_value* inputs_;
  int64_t inputs_taken_ = 0;
  const Node* node_ = nullptr;
  bool is_first_pass_ = true;
  std::vector<View> values_, eager_;
  std::vector<Home> homes_;
  std::vector<int64_t> owners_;  // The result that each buffer was made for, or -1.
};

// In ops/pointwise.cpp. The operands broadcast to `out`. Null if that is empty.
Step* add_pointwise(Builder& builder, const Operand& out, const Operand& x,
                    const qops_epilogue& epilogue = {}, const std::optional<Operand>& factor = {},
                    const std::optional<Operand>& residual = {},
                    const std::optional<View>& slope = {});

inline void expect_image(const View& image, std::string_view name) {
  expect(image.rank() == 4 && image.size(2) && image.size(3), name,
         " must have 4 dimensions, a height and a width");
}

}  // namespace qops
