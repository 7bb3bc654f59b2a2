// Works on blocks that fit the first cache: stage the inputs, compute dense rows, store the result.
#include "elementwise.h"
#include "finisher.h"
#include "mover.h"
#include "parallel.h"

namespace qops::QOPS_ISA {
namespace {

constexpr int64_t kBlockElements = 8192;

using Operands = const qops_tensor* [kOperands];

// A grid of equal blocks over the axes.
struct Blocks {
  // Each operand's densest axes go into a block first, so that no cache line is fetched twice.
  Blocks(const Axes<kOperands>& all, int lead) : axes(all.simplified(lead)), block(axes) {
    for (auto& axis : block) axis.size = 1;
    const auto grow = [&](int i, int64_t wanted) {
      if (wanted <= block[i].size) return;
      splits[i] = Split(axes[i].size, wanted);
      block[i].size = splits[i].length;
    };
    for (int i = 0; i < axes.rank(); ++i) splits[i] = Split(axes[i].size, 1);
    for (const int operand : {kX, kOut, kFactor, kResidual}) {
      for (int64_t run = 1, i = 0; i < axes.rank() && run < 64; ++i) {
        if (axes[i].strides[operand] != run || axes[i].size == 1) continue;
        grow(i, ceil_div(64, run));
        run *= axes[i].size;
        i = -1;
      }
    }
    for (int i = 0; i < axes.rank(); ++i) grow(i, kBlockElements * block[i].size / block.count());
    for (const Split& split : splits) count *= split.count;

    // Rows are the lead's own, unless those are too short to be worth computing in place.
    for (; row_rank < block.rank() && block[row_rank].strides[lead] == row_length; ++row_rank) {
      row_length *= block[row_rank].size;
    }
    if (row_length < 128) row_rank = block.rank(), row_length = block.count();
  }

  // Calls `body` with each operand's address, for the blocks `begin..end`.
  template <typename Body>
  void for_each(int64_t begin, int64_t end, const Operands& operands, const Body& body) const {
    int64_t index[Axes<kOperands>::kCapacity];
    for (int64_t i = 0, rest = begin; i < axes.rank(); rest /= splits[i++].count) {
      index[i] = rest % splits[i].count;
    }
    for (; begin < end; ++begin) {
      uint8_t* origins[kOperands] = {};
      for (int t = 0; t < kOperands; ++t) {
        if (!operands[t]->data) continue;
        int64_t offset = 0;
        for (int i = 0; i < axes.rank(); ++i)
          offset += splits[i].start(index[i]) * axes[i].strides[t];
        origins[t] = static_cast<uint8_t*>(operands[t]->data) + offset * element_size(*operands[t]);
      }
      body(origins);
      for (int i = 0; i < axes.rank() && ++index[i] == splits[i].count; ++i) index[i] = 0;
    }
  }

  Axes<kOperands> axes, block;
  Split splits[Axes<kOperands>::kCapacity];
  int64_t count = 1, row_length = 1;
  int row_rank = 0;
};

void copy_blocks(const Blocks& blocks, int64_t begin, int64_t end, const Operands& operands) {
  thread_local Mover thread_mover;
  Mover& mover = thread_mover;
  Axes<2> block;
  for (auto& axis : blocks.block)
    block.push_back({axis.size, {axis.strides[kX], axis.strides[kOut]}});
  mover.plan(block, element_size(*operands[kX]));
  blocks.for_each(begin, end, operands, [&](auto& origins) { mover(origins[kX], origins[kOut]); });
}

// `compute(x, factor, destination)` takes one row.
template <typename Compute>
void compute_blocks(const Blocks& blocks, int64_t begin, int64_t end, const Operands& operands,
                    const Compute& compute) {
  thread_local Stage thread_stages[kOperands];
  Stage* stages = thread_stages;
  for (int t = 0; t < kOperands; ++t) {
    if (!operands[t]->data) continue;
    Axes<1> block;
    for (auto& axis : blocks.block) block.push_back({axis.size, {axis.strides[t]}});
    stages[t].plan(t == kOut ? Stage::kWrite : Stage::kRead, block, blocks.row_rank,
                   element_size(*operands[t]));
  }
  const int64_t rows = blocks.block.count() / blocks.row_length;
  blocks.for_each(begin, end, operands, [&](auto& origins) {
    const uint8_t* inputs[kOperands] = {};
    for (const int t : {kX, kFactor, kResidual, kSlope}) {
      if (origins[t]) inputs[t] = stages[t].read(origins[t]);
    }
    uint8_t* out = stages[kOut].open(origins[kOut]);
    for (int64_t row = 0; row < rows; ++row) {
      const auto input = [&](int t) {
        return inputs[t] ? inputs[t] + stages[t].row_offset(row) : nullptr;
      };
      compute(input(kX), input(kFactor),
              {out + stages[kOut].row_offset(row), input(kResidual), input(kSlope)});
    }
    stages[kOut].write(origins[kOut]);
  });
}

}  // namespace

void elementwise(const qops_context& context, const qops_pointwise_args& a,
                 const Axes<kOperands>& axes) {
  const Operands operands = {&a.x, &a.out, &a.factor, &a.epilogue.residual, &a.slope};
  // Rows follow the order of a float tensor, since bytes are cheaper to rearrange.
  const bool x_is_broadcast = std::any_of(
      axes.begin(), axes.end(), [](auto& axis) { return axis.size > 1 && axis.strides[kX] == 0; });
  const Blocks blocks(axes, is_float(a.x) && !is_float(a.out) && !x_is_broadcast ? kX : kOut);

  const Converter convert(a.x, a.epilogue, a.out);
  const Reader read_x(a.x), read_factor(a.factor);
  const Finisher finish(read_x.scale * read_factor.scale, read_x.bound * read_factor.bound,
                        a.epilogue, a.out);
  const auto compute = [&](const uint8_t* x, const uint8_t* factor, Destination to) {
    if (!factor) return convert(blocks.row_length, x, to);
    finish(blocks.row_length, to, [=](int64_t i) {
      const Quad left = read_x(x, i), right = read_factor(factor, i);
      return Quad::of([&](int k) { return left[k] * right[k]; });
    });
  };
  const int64_t grain = kGrainElements / blocks.block.count();
  parallel_for(context, blocks.count, grain, [&](int64_t begin, int64_t end) {
    if (convert.is_copy() && !a.factor.data) return copy_blocks(blocks, begin, end, operands);
    compute_blocks(blocks, begin, end, operands, compute);
  });
}

void pointwise(const qops_context& context, const qops_pointwise_args& a) {
  Axes<kOperands> axes;
  for (int i = 0; i < 4; ++i) {
    axes.push_back({a.out.sizes[i],
                    {a.x.strides[i], a.out.strides[i], a.factor.strides[i],
                     a.epilogue.residual.strides[i], a.slope.strides[i]}});
  }
  elementwise(context, a, axes);
}

}  // namespace qops::QOPS_ISA
