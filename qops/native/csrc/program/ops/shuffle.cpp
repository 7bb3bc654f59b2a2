#include "builder.h"

namespace qops::ops {
namespace {

// Adds a shuffle or an unshuffle whose result ends in the sizes `image`. Leading dimensions are
// flattened, since the kernels take exactly one batch dimension.
void add_shuffle(Builder& b, const Node& node, Kernel kernel, Args args, const Sizes& image) {
  const Operand x = b.operand("x");
  Sizes shape(x.sizes.begin(), x.sizes.end() - 3);
  const int64_t batch = count_of(shape);
  shape.insert(shape.end(), image.begin(), image.end());
  const Operand out =
      b.out(shape, b.order(x.rank(), b.eager(node["x"]).looks_channels_last()), x.rank() <= 4);
  const auto images = [&](const Operand& t) {
    return (t.rank() == 4 ? t : t.with(b.reshaped(t, {batch, t.size(-3), t.size(-2), t.size(-1)})))
        .tensor();
  };
  args.x = images(x), args.out = images(out);
  b.add(kernel, args, x.rank() == 4);
}

const View& images_in(const Builder& b, const Node& node) {
  expect(b[node["x"]].rank() >= 3, "x must have at least 3 dimensions");
  return b[node["x"]];
}

}  // namespace

void pixel_shuffle(Builder& b, const Node& node) {
  const View& x = images_in(b, node);
  Args args;
  const int64_t r = args.shuffle = node["factor"].integer;
  expect(x.size(-3) % (r * r) == 0, "factor squared must divide the channels of x");
  add_shuffle(b, node, Kernel::pixel_shuffle, args,
              {x.size(-3) / (r * r), x.size(-2) * r, x.size(-1) * r});
}

void pixel_unshuffle(Builder& b, const Node& node) {
  const View& x = images_in(b, node);
  Args args;
  const int64_t r = args.window.size[0] = args.window.stride[0] = node["factor"].integer;
  expect(x.size(-2) % r == 0 && x.size(-1) % r == 0, "factor must divide the size of x");
  add_shuffle(b, node, Kernel::pixel_unshuffle, args,
              {count_of({x.size(-3), r, r}), x.size(-2) / r, x.size(-1) / r});
}

}  // namespace qops::ops
