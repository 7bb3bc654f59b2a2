#include "builder.h"

namespace qops::ops {

void grid_sample(Builder& b, const Node& node) {
  const Operand x = b.operand("x"), grid = plain(b[node["grid"]]);
  expect_image(x, "x");
  expect(std::max(x.size(2), x.size(3)) <= 1 << 24, "x is too high or too wide");
  expect(grid.dtype == QOPS_FLOAT32 && grid.rank() == 4 && grid.size(0) == x.size(0) &&
             grid.size(3) == 2,
         "grid must be float32, of shape [N, H, W, 2]");
  const size_t mode = index_in(kResizeModeNames, node["mode"]);
  const size_t padding = index_in(kGridPaddingNames, node["padding_mode"]);
  expect(mode == QOPS_NEAREST || mode == QOPS_BILINEAR, "mode is unknown");
  expect(padding < std::size(kGridPaddingNames), "padding_mode is unknown");

  const Sizes shape{x.size(0), x.size(1), grid.size(1), grid.size(2)};
  Args args;
  args.x = x.tensor(), args.factor = grid.tensor();
  args.out = b.out(shape, b.order(4, false)).tensor();
  args.epilogue = b.epilogue(shape[1]);
  if (const auto residual = b.residual(shape)) args.epilogue.residual = residual->tensor();
  args.mode = qops_resize_mode(mode), args.grid_padding = qops_grid_padding(padding);
  args.align_corners = node["align_corners"].integer;
  // Any row of the result may read any row of `x`, so the step is not local and runs in no bands.
  b.add(Kernel::grid_sample, args, false);
}

}  // namespace qops::ops
