// The elementwise loop. It works on blocks that fit L1 cache: it gathers the inputs into dense
// rows, computes those rows, and stores the result.
#include <array>

#include "block_copy.h"
#include "elementwise.h"
#include "epilogue_writer.h"
#include "narrow_shuffle.h"
#include "parallel.h"

namespace qops::QOPS_ISA {
namespace {

constexpr int64_t kBlockElements = 16384;

// Input and output up to this total size are probably cached, so prefetching would only cost time.
constexpr int64_t kCachedBytes = 4 << 20;

using Operands = const qops_tensor* [kOperands];
using Origins = std::array<uint8_t*, kOperands>;

// How many times each of an operand's elements is read.
int64_t reuse_of(const Axes<kOperands>& axes, int operand) {
  int64_t reuse = 1;
  for (const auto& axis : axes) reuse *= axis.strides[operand] ? 1 : axis.size;
  return reuse;
}

// A grid of equal blocks over the axes. The loops follow the memory order of the operand `lead`.
struct Blocks {
  // A block first takes a cache line's worth of each operand's contiguous axes, so that no line is
  // fetched twice. It takes a very short axis whole, since a part of one would leave gaps. Then it
  // grows to about `kBlockElements`.
  Blocks(const Axes<kOperands>& all, int lead) : axes(all.simplified(lead)), block(axes) {
    for (auto& axis : block) axis.size = 1;
    const auto grow = [&](int i, int64_t wanted) {
      if (wanted <= block[i].size) return;
      splits[i] = Split(axes[i].size, wanted);
      block[i].size = splits[i].length;
    };
    for (int i = 0; i < axes.rank(); ++i) splits[i] = Split(axes[i].size, 1);
    for (const int operand : {kX, kOut, kFactor, kResidual}) {
      if (operand != lead && reuse_of(axes, operand) > 16) continue;
      for (int64_t run = 1, i = 0; i < axes.rank(); ++i) {
        if (axes[i].strides[operand] != run || axes[i].size == 1) continue;
        const bool is_short = axes[i].size <= 4 && run * axes[i].size <= kBlockElements;
        grow(i, is_short ? axes[i].size : ceil_div(kLineBytes, run));
        run *= axes[i].size;
        i = -1;
      }
    }
    for (int i = 0; i < axes.rank(); ++i) grow(i, kBlockElements * block[i].size / block.count());
    for (const Split& split : splits) count *= split.count;

    // Along the axes where the lead is broadcast, a block is computed once and stored many times.
    int64_t copies = 1;
    for (; copy_rank < block.rank() && block[copy_rank].strides[lead] == 0; ++copy_rank) {
      copies *= block[copy_rank].size;
    }
    // A row is a contiguous run of the lead. If those are too short to be worth computing in place,
    // the whole block becomes one row.
    const int rank = block.rank() - copy_rank;
    for (; row_rank < rank && block[copy_rank + row_rank].strides[lead] == row_length; ++row_rank) {
      row_length *= block[copy_rank + row_rank].size;
    }
    if (row_length < 128) row_rank = rank, row_length = block.count() / copies;
    rows = block.count() / copies / row_length;
  }

  // Calls `body(origins, prefetcher)` for the blocks `begin..end`, with each operand's address in
  // the block. `body` advances the prefetcher `steps` times, unless the prefetcher is null.
  template <typename Body>
  void for_each(int64_t begin, int64_t end, const Operands& operands, int64_t steps,
                const Body& body) const {
    Prefetcher planned{};
    Prefetcher* prefetcher =
        steps && axes.count() * (element_size(*operands[kX]) + element_size(*operands[kOut])) >
                     kCachedBytes
            ? &planned
            : nullptr;
    for (int t = 0; prefetcher && t < Prefetcher::kTensors; ++t) {
      Axes<1> own;
      for (auto& axis : block) own.push_back({axis.size, {axis.strides[t]}});
      prefetcher->plan(t, own, element_size(*operands[t]), steps);
    }
    int64_t index[Axes<kOperands>::kCapacity];
    for (int64_t i = 0, rest = begin; i < axes.rank(); rest /= splits[i++].count) {
      index[i] = rest % splits[i].count;
    }
    for (Origins next = locate(index, operands); begin < end; ++begin) {
      const Origins origins = next;
      for (int i = 0; i < axes.rank() && ++index[i] == splits[i].count; ++i) index[i] = 0;
      next = locate(index, operands);
      for (int t = 0; prefetcher && t < Prefetcher::kTensors; ++t) prefetcher->start(t, next[t]);
      body(origins, prefetcher);
    }
  }

  Origins locate(const int64_t* index, const Operands& operands) const {
    int64_t offsets[kOperands] = {};
    for (int i = 0; i < axes.rank(); ++i) {
      const int64_t start = splits[i].start(index[i]);
      for (int t = 0; t < kOperands; ++t) offsets[t] += start * axes[i].strides[t];
    }
    Origins origins;
    for (int t = 0; t < kOperands; ++t) {
      origins[t] =
          static_cast<uint8_t*>(operands[t]->data) + offsets[t] * element_size(*operands[t]);
    }
    return origins;
  }

  Axes<kOperands> axes, block;
  Split splits[Axes<kOperands>::kCapacity];
  int64_t count = 1, rows = 1, row_length = 1;
  int copy_rank = 0, row_rank = 0;
};

// Chooses the operand whose memory order the rows follow. The others are rearranged to match it.
Operand choose_lead(const Args& a, const Axes<kOperands>& axes, const Converter& convert) {
  const bool is_table = convert.is_table() && !a.factor.data;
  // If `x` is broadcast, apply a table before the repetition, when there are fewer elements.
  if (reuse_of(axes, kX) > 1) return is_table ? kX : kOut;
  // An output with a short innermost axis is interleaved, and has longer rows than a planar input.
  if (is_table && !convert.is_copy()) return axes.simplified(kOut)[0].size < kPartBytes ? kOut : kX;
  // Follow the float side, because codes are cheaper to rearrange than floats.
  return is_float(a.x) && !is_float(a.out) ? kX : kOut;
}

void copy_blocks(const Blocks& blocks, int64_t begin, int64_t end, const Operands& operands) {
  BlockCopy copy;
  Axes<2> block;
  for (auto& axis : blocks.block)
    block.push_back({axis.size, {axis.strides[kX], axis.strides[kOut]}});
  copy.plan(block, element_size(*operands[kX]));
  blocks.for_each(
      begin, end, operands, copy.is_streaming() ? 0 : copy.steps(),
      [&](auto& origins, Prefetcher* prefetcher) { copy(origins[kX], origins[kOut], prefetcher); });
}

// Calls `compute(count, x, factor, destination)` on each dense row of the blocks `begin..end`.
template <typename Compute>
void compute_blocks(const Blocks& blocks, int64_t begin, int64_t end, const Operands& operands,
                    const Compute& compute) {
  Stage stages[kOperands];
  int64_t steps = 0;
  for (int t = 0; t < kOperands; ++t) {
    if (!operands[t]->data) continue;
    Axes<1> block, copies;
    for (int i = 0; i < blocks.block.rank(); ++i) {
      const Axis<1> axis{blocks.block[i].size, {blocks.block[i].strides[t]}};
      if (i >= blocks.copy_rank)
        block.push_back(axis);
      else if (t == kOut)
        copies.push_back(axis);
    }
    stages[t].plan(t == kOut ? Stage::kWrite : Stage::kRead, block, blocks.row_rank,
                   element_size(*operands[t]), false, copies);
    steps += stages[t].steps();
  }
  // Long rows are computed in pieces, so that the prefetches are spread between them.
  const Split pieces(blocks.row_length, steps ? 2048 : blocks.row_length);
  if (steps) steps += blocks.rows * pieces.count;
  blocks.for_each(begin, end, operands, steps, [&](auto& origins, Prefetcher* prefetcher) {
    const uint8_t* inputs[kOperands] = {};
    for (const int t : {kX, kFactor, kResidual, kSlope}) {
      if (origins[t]) inputs[t] = stages[t].read(origins[t], prefetcher);
    }
    uint8_t* out = stages[kOut].open(origins[kOut]);
    for (int64_t row = 0; row < blocks.rows; ++row) {
      for (int64_t piece = 0; piece < pieces.count; ++piece) {
        const auto offset = [&](int t) {
          return stages[t].row_offset(row) + pieces.start(piece) * element_size(*operands[t]);
        };
        const auto input = [&](int t) { return inputs[t] ? inputs[t] + offset(t) : nullptr; };
        if (prefetcher) prefetcher->advance();
        compute(pieces.length, input(kX), input(kFactor),
                {out + offset(kOut), input(kResidual), input(kSlope)});
      }
    }
    stages[kOut].write(origins[kOut], prefetcher);
  });
}

}  // namespace

void elementwise(const Context& context, const Args& a, const Axes<kOperands>& axes) {
  const Operands operands = {&a.x, &a.out, &a.factor, &a.epilogue.residual, &a.slope};
  const Converter convert(a.x, a.epilogue, a.out);
  if (shuffle_narrow_pixels(context, a, axes, convert)) return;
  const Blocks blocks(axes, choose_lead(a, axes, convert));
  const Reader read_x(a.x), read_factor(a.factor);
  const EpilogueWriter finish(read_x.scale * read_factor.scale, read_x.bound * read_factor.bound,
                              a.epilogue, a.out);
  const auto compute = [&](int64_t count, const uint8_t* x, const uint8_t* factor, Destination to) {
    if (!factor) return convert(count, x, to);
    finish(count, to, [=](int64_t i) {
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

void pointwise(const Context& context, const Args& a) {
  Axes<kOperands> axes;
  for (int i = 0; i < 4; ++i) {
    axes.push_back({a.out.sizes[i],
                    {a.x.strides[i], a.out.strides[i], a.factor.strides[i],
                     a.epilogue.residual.strides[i], a.slope.strides[i]}});
  }
  elementwise(context, a, axes.simplified(kOut));
}

}  // namespace qops::QOPS_ISA
