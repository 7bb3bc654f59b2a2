// Lowers pad to pointwise steps, each of which fills one block of the result or copies it from `x`.
// If `x` needs no requantizing, its producer may write the interior directly, leaving only the
// border to do.
#include <cfloat>
#include <cmath>

#include "builder.h"

namespace qops::ops {
namespace {

// A range of the result along one dimension. Index `start + i` reads `x` at `source + step * i`, or
// gets the pad value if `is_filled`.
struct Run {
  int64_t start, length, source, step;
  bool is_filled;
};

// Splits one dimension into the padding before, the interior and the padding after.
std::vector<Run> runs_of(qops_pad_mode mode, int64_t size, int64_t before, int64_t after) {
  std::vector<Run> runs;
  const int64_t ends[] = {-before, 0, size, size + after};
  for (const int side : {-1, 0, 1}) {
    const int64_t first = std::max(ends[side + 1], -before);
    const int64_t length = std::min(ends[side + 2], size + after) - first;
    Run run{first + before, length, first, 1, side && mode == QOPS_CONSTANT};
    if (side && mode == QOPS_CIRCULAR) run.source -= side * size;
    if (side && mode == QOPS_REPLICATE) run.source = side < 0 ? 0 : size - 1, run.step = 0;
    if (side && mode == QOPS_REFLECT)
      run.source = (side < 0 ? 0 : 2 * size - 2) - first, run.step = -1;
    if (length > 0) runs.push_back(run);
  }
  return runs;
}

struct Padder {
  // Adds a step for each combination of runs in the dimensions from `dim` on. Kernels take no
  // negative strides, so a reflected run becomes one of the outer `loops`.
  void add(int dim, const Operand& out, const Operand& x, const std::vector<Loop>& loops) const {
    if (dim == out.rank()) {
      if (x.is(out)) return;
      if (Step* step = add_pointwise(b, out, x)) {
        step->loops.insert(step->loops.end(), loops.begin(), loops.end());
        step->is_local = false;
      }
      return;
    }
    for (const Run& run : runs[dim]) {
      const int64_t length = run.step < 0 ? 1 : run.length;
      const Operand target = out.with(out.sliced(dim, run.start, length));
      std::vector<Loop> more = loops;
      if (run.step < 0) more.push_back({run.length, {out.strides[dim], -x.strides[dim]}});
      run.is_filled
          ? add(out.rank(), target, fill, {})
          : add(dim + 1, target, x.with(x.sliced(dim, run.source, run.step ? length : 1)), more);
    }
  }

  Builder& b;
  Operand fill;
  std::vector<std::vector<Run>> runs;
};

}  // namespace

void pad(Builder& b, const Node& node) {
  const Operand x = b.operand("x");
  const Sizes amounts = b.integers(node["amounts"]);
  const size_t mode = index_in(kPadModeNames, node["mode"]);
  expect(mode < std::size(kPadModeNames), "mode is unknown");
  expect(amounts.size() % 2 == 0 &&
             int64_t(amounts.size()) <= 2 * std::min<int64_t>(x.rank(), kMaxPadded),
         "amounts must hold a pair for each of up to 4 dimensions");
  const float value = narrowed(node["value"]);
  Padder padder{b, plain({{}, {}, QOPS_FLOAT32, {}, b.keep(&value, sizeof value)}), {}};
  Sizes shape = x.sizes, starts(x.rank());
  bool crops = false;
  for (int dim = 0; dim < x.rank(); ++dim) {
    const size_t pair = 2 * (x.rank() - 1 - dim);
    const bool is_padded = pair < amounts.size();
    const int64_t before = is_padded ? amounts[pair] : 0, after = is_padded ? amounts[pair + 1] : 0;
    const int64_t size = x.size(dim);
    const int64_t most = mode == QOPS_REFLECT ? size - 1 : mode == QOPS_CIRCULAR ? size : 1 << 30;
    expect(!is_padded || (std::min(before, after) >= -size && std::max(before, after) <= most &&
                          size + before + after >= 0 && (size || mode == QOPS_CONSTANT)),
           "amounts do not fit x");
    padder.runs.push_back(runs_of(qops_pad_mode(mode), size, before, after));
    shape[dim] += before + after, starts[dim] = before, crops |= before < 0 || after < 0;
  }
  const Operand out = b.out(shape, b.order(shape.size(), b.eager(node["x"]).looks_channels_last()));
  const View* whole = b.movable_whole(x);
  if (whole && x.is(*whole) && !crops && keeps_codes(x, out)) b.move_into_result(x, starts);
  if (out.count()) padder.add(0, out, x, {});
}

}  // namespace qops::ops
