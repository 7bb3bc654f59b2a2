// The nodes that compute nothing: a program's inputs, constants and outputs, and views.
#include "builder.h"

namespace qops::ops {
namespace {

void expect_sizes(const Builder& b, const Item& wanted, const View& view, const char* name) {
  if (!wanted) return;
  const Sizes sizes = b.integers(wanted);
  expect(sizes.size() == view.sizes.size(), name, " has the wrong number of dimensions");
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    expect(sizes[dim] == -1 || sizes[dim] == view.sizes[dim], name, " has the wrong shape");
  }
}

// Resolves the argument `shape`. A size of -1 is inferred from the number of elements, and -2 - d
// stands for the size of `x`'s dimension d.
Sizes shape_for(const Builder& b, const Node& node) {
  const View& x = b[node["x"]];
  Sizes shape = b.integers(node["shape"]);
  int64_t* left_over = nullptr;
  for (int64_t& size : shape) {
    if (size == -1 && !left_over) *(left_over = &size) = 1;
    if (size < -1 && -2 - size < x.rank()) size = x.sizes[-2 - size];
  }
  const int64_t count = count_of(shape);
  if (left_over && count) *left_over = x.count() / count;
  return shape;
}

}  // namespace

void input(Builder& b, const Node& node) {
  const qops_value& given = b.take_input();
  expect(given.rank >= 0, "an input is not a tensor");
  expect(given.dtype == node["dtype"].integer, "an input has the wrong dtype");
  View view{{given.sizes, given.sizes + given.rank},
            {given.strides, given.strides + given.rank},
            given.dtype};
  for (const int64_t stride : view.strides) expect(stride >= 0, "an input has a negative stride");
  expect_sizes(b, node["sizes"], view, "an input");
  if (const Item& order = node["dim_order"]) {
    // Dimensions of size 1 may have any stride. Normalize them, so that each layout has one form.
    const View dense = View::dense(view.sizes, view.dtype, b.integers(order));
    expect(view.has_strides(dense.strides), "an input has the wrong dim order");
    view = dense;
  }
  b.define(b.add_input(view, node["frozen"].integer));
}

// An integer input. A tensor passed here is marked with a non-empty `sizes`, and is an error only
// if some node reads the number.
void number(Builder& b, const Node&) {
  const qops_value& given = b.take_input();
  View view{Sizes(given.rank >= 0), {}};
  view.integer = given.integer;
  b.define(view);
}

void constant(Builder& b, const Node& node) {
  View view = View::dense(b.integers(node["sizes"]), qops_dtype(node["dtype"].integer),
                          b.integers(node["dim_order"]));
  view.data = b.program().data + node["offset"].integer;
  b.define(view);
}

void output(Builder& b, const Node& node) {
  expect_sizes(b, node["sizes"], b[node["x"]], "the result");
  b.add_output(node["x"], b.integers(node["dim_order"]));
}

void slice(Builder& b, const Node& node) {
  const View& x = b[node["x"]];
  const int64_t dim = node["dim"].integer, step = node["step"].integer;
  expect(dim >= 0 && dim < x.rank(), "dim is out of range");
  // A length of -n means the dimension's size minus n.
  const int64_t start = b.integer(node["start"]), given = b.integer(node["length"]);
  const int64_t length = given < 0 ? x.sizes[dim] + given : given;
  const bool is_inside = start >= 0 && start < x.sizes[dim] && length > 0 &&
                         length - 1 <= (x.sizes[dim] - 1 - start) / step;
  expect(is_inside || !length, "a slice reaches outside its tensor");
  b.define(x.sliced(int(dim), start, length, step));
}

void permute(Builder& b, const Node& node) {
  const View& x = b[node["x"]];
  expect(node["dims"].items.size() == x.sizes.size(), "dims does not fit x");
  b.define(x.permuted(b.integers(node["dims"])));
}

void view(Builder& b, const Node& node) {
  const Sizes shape = shape_for(b, node);
  expect(count_of(shape) == b[node["x"]].count(), "shape does not fit x");
  b.define(b.reshaped(b[node["x"]], shape));
}

void expand(Builder& b, const Node& node) {
  const Sizes shape = shape_for(b, node);
  expect(b[node["x"]].broadcasts_to(shape), "shape does not fit x");
  b.define(b[node["x"]].expanded(shape));
}

}  // namespace qops::ops
