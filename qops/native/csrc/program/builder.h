// The Builder, which each op in ops/ uses to lower a node into steps (kernel calls).
//
// The nodes are lowered twice. The first pass gives each value the layout that eager PyTorch would,
// and learns which values end up in an output or inside the result of a cat or pad. The second pass
// has their producers write them there directly, which saves a copy.
#pragma once

#include "error.h"
#include "plan.h"

namespace qops {

// A view with its quantization parameters. Its stored integers are called codes.
struct Operand : View {
  Operand with(const View& view) const { return {view, scale, zero_point, qmin, qmax}; }
  qops_tensor tensor() const;

  qops_vector scale = {}, zero_point = {};
  int32_t qmin = 0, qmax = 0;
};

// Wraps a view as an operand with scale 1, zero point 0 and the full range of its dtype.
Operand plain(const View& view);

// Whether requantizing from `x` to `out` is known to change no code.
bool keeps_codes(const Operand& x, const Operand& out);

// Converts a double to float32. A number outside float32's range becomes an infinity.
float narrowed(const Item& number);

class Builder {
 public:
  Builder(Plan& plan, const qops_value* inputs) : plan_(plan), inputs_(inputs) {}
  void lower_all();

  const Program& program() const { return plan_.program; }
  const View& operator[](const Item& value) const { return values_[value.integer]; }
  // The value in the layout that eager PyTorch would give it, which may differ from its real one.
  const View& eager(const Item& value) const {
    return (is_first_pass_ ? values_ : eager_)[value.integer];
  }
  int64_t integer(const Item& item) const;
  Sizes integers(const Item& list) const;

  // Reads a tensor that has one element, or one for each channel. If the tensor is absent, every
  // channel gets `otherwise`. `name` is for error messages.
  qops_vector vector(std::string_view name, const Item& tensor, int64_t channels,
                     double otherwise = 0) const;
  // Reads the argument `name`, which must be float32 with one element for each channel. If it is
  // absent, every channel gets `otherwise`.
  qops_vector floats(std::string_view name, int64_t channels, double otherwise) const;
  // Checks the argument `windows` (see qops/spec/windows.py) against a dense result of `rows` rows,
  // and copies it into `args`.
  void read_windows(Args& args, int64_t rows) const;
  // Copies `data` into memory that lives as long as the plan.
  const void* keep(const void* data, size_t bytes);
  // Reads the tensor argument `name`, with the scale and zero point that follow it in the schema.
  Operand operand(std::string_view name, int64_t channels = 1) const;
  // Like `operand`, but a scale tensor of several elements holds per-channel gains, which multiply
  // the scalar scale in `scale.value`.
  Operand gained(std::string_view name, int64_t channels) const;
  // Reads the node's epilogue. The caller sets its residual, since each op views that differently.
  qops_epilogue epilogue(int64_t channels) const;
  std::optional<Operand> residual(const Sizes& shape, int64_t channels = 1) const;
  // The dim order that the argument `memory_format` asks for. Without one, `channels_last` decides.
  Order order(size_t rank, bool channels_last) const;

  // Allocates the node's result number `which`, to which eager PyTorch would give the layout
  // `eager`. `is_movable` says that the kernel can write any strides, so the result may be moved
  // into an output of another layout, or into part of a larger value.
  View result(const View& eager, bool is_movable, int64_t which = 0);
  // Like `result`, with the node's `out_*` dtype and quantization parameters.
  Operand out(const Sizes& shape, const Order& order, bool is_movable = true);
  Operand out(const View& eager, bool is_movable);
  // Sets the node's result to a view, with no allocation.
  void define(const View& view) { values_[node_->result] = view; }
  View temporary(const Sizes& shape, qops_dtype dtype, bool is_channels_last = false);
  // Reshapes `view`, and adds a copy step if its strides require one.
  View reshaped(const View& view, const Sizes& shape);

  const qops_value& take_input() { return inputs_[inputs_taken_++]; }
  View add_input(View view, bool is_frozen);
  void add_output(const Item& value, const Order& order);
  // The whole result that `view` is a part of, or null if that result can no longer be moved.
  const View* movable_whole(const View& view) const;
  // Places that whole result inside the current node's result, starting at the indices `starts`.
  void move_into_result(const View& view, const Sizes& starts);

  // Appends a step, or returns null if its result is empty. See `Step` for `is_local`.
  Step* add(Kernel kernel, const Args& args, bool is_local);

 private:
  // Where a result is written: into the program's output number `output`, into the value `parent`
  // from the indices `starts` on, or with neither into a buffer of its own.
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

// Appends a pointwise step whose operands broadcast to `out`, or returns null if `out` is empty.
// With only `out` and `x`, the step copies or requantizes. Defined in ops/pointwise.cpp.
Step* add_pointwise(Builder& builder, const Operand& out, const Operand& x,
                    const qops_epilogue& epilogue = {}, const std::optional<Operand>& factor = {},
                    const std::optional<Operand>& residual = {},
                    const std::optional<View>& slope = {});

inline void expect_image(const View& image, std::string_view name) {
  expect(image.rank() == 4 && image.size(2) && image.size(3), name,
         " must have 4 dimensions, a height and a width");
}

}  // namespace qops
