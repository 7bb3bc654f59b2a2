#include "block_copy.h"

#include <array>
#include <type_traits>

#include "bytes.h"

namespace qops::QOPS_ISA {
namespace {

// About how many bytes are transposed between two calls to the prefetcher.
constexpr int64_t kBatchBytes = 2048;
constexpr int kSource = BlockCopy::kSource, kTarget = BlockCopy::kTarget;

// Calls `copy(from, to)` at each point of the two innermost loops.
template <typename Copy>
QOPS_INLINE void each_run(const Axes<2>& loops, const uint8_t* source, uint8_t* target, Copy copy) {
  const Axis<2> inner = loops[0], outer = loops[1];
  for (int64_t i = 0; i < outer.size; ++i) {
    const uint8_t* from = source + i * outer.strides[kSource];
    uint8_t* to = target + i * outer.strides[kTarget];
    for (int64_t j = 0; j < inner.size; ++j) {
      copy(from + j * inner.strides[kSource], to + j * inner.strides[kTarget]);
    }
  }
}

// Copies runs of `run` bytes with moves of `kChunk` bytes, the last of which may overlap.
template <int kChunk>
void copy_in_chunks(int64_t run, const Axes<2>& loops, const uint8_t* source, uint8_t* target) {
  using Chunk = std::conditional_t<kChunk == kVectorBytes, Bytes, std::array<uint8_t, kChunk>>;
  const int64_t last = run - kChunk;
  each_run(loops, source, target, [=](const uint8_t* from, uint8_t* to) {
    store(to, load<Chunk>(from));
    if (!last) return;
    if constexpr (kChunk == kVectorBytes) {
      for (int64_t i = kChunk; i < last; i += kChunk) store(to + i, load<Chunk>(from + i));
    }
    store(to + last, load<Chunk>(from + last));
  });
}

template <int kChunk = kVectorBytes>
auto widest_copy(int64_t run) {
  if constexpr (kChunk > 1) {
    if (run < kChunk) return widest_copy<kChunk / 2>(run);
  }
  return &copy_in_chunks<kChunk>;
}

void fill_runs(int64_t run, const Axes<2>& loops, const uint8_t* source, uint8_t* target) {
  each_run(loops, source, target,
           [=](const uint8_t* from, uint8_t* to) { std::memset(to, *from, run); });
}

// Whether the axis fills contiguous bytes of the target, from contiguous or repeated source bytes.
bool is_run(const Axis<2>& axis) {
  return axis.strides[kSource] <= 1 && axis.strides[kTarget] == 1;
}

int longest(const Axes<2>& axes) {
  const auto shorter = [](auto& a, auto& b) { return a.size < b.size; };
  return int(std::max_element(axes.begin(), axes.end(), shorter) - axes.begin());
}

// Removes and returns the axes that are contiguous on `side`, which form one group of a tile (see
// transpose.h). It stops once the group fills `pitch`, or is a multiple of 16 bytes.
Axes<2> take_group(Axes<2>& axes, int side, int64_t pitch) {
  Axes<2> group;
  for (int i = 0; i < axes.rank() && group.count() != pitch && group.count() % kPartBytes; ++i) {
    if (axes[i].strides[side] != group.count()) continue;
    group.push_back(axes.remove(i));
    i = -1;
  }
  return group;
}

}  // namespace

void BlockCopy::Pass::plan_runs(Axes<2> axes) {
  const bool has_run = is_run(axes[0]) && (axes[0].strides[kSource] || axes[0].size >= 8);
  const Axis<2> run = has_run ? axes.remove(0) : Axis<2>{1, {1, 1}};
  while (axes.rank() < 2) axes.push_back({1, {}});
  if (run.size < kPartBytes && axes[0].size < 8) std::swap(axes[0], axes[longest(axes)]);
  copy_runs_ = run.strides[kSource] ? widest_copy(run.size) : fill_runs;
  run_ = run.size;
  loops_ = axes;
  transpose_ = nullptr;
}

bool BlockCopy::Pass::plan_tiles(const Axes<2>& axes) {
  // Look for a long axis that is dense on one side and steps from group to group on the other.
  for (int i = 0; i < axes.rank(); ++i) {
    Axes<2> loops = axes;
    const Axis<2> along = loops.remove(i);
    packs_ = along.strides[kSource] == 1;
    const int planar = packs_ ? kSource : kTarget, packed = 1 - planar;
    if (along.size < kPartBytes || along.strides[planar] != 1) continue;
    const int64_t pitch = along.strides[packed];
    const Axes<2> group = take_group(loops, packed, pitch);
    width_ = group.count();
    if (width_ < kPartBytes && (width_ == 1 || width_ != pitch)) continue;

    loops = loops.simplified(packed);

    // Cut a long axis into whole vectors, so that the tiles that are transposed together in one
    // vector are adjacent on the planar side.
    const int64_t span = along.size >= kVectorBytes ? kVectorBytes : kPartBytes;
    const int64_t used = round_up(along.size, span) / kPartBytes * loops.count();
    const int64_t count = round_up(used, kParts);
    int64_t* offsets = offsets_.get<int64_t>(2 * count + width_ + loops.count());
    int64_t *planes = offsets + 2 * count, *starts = planes + width_;
    group.list_offsets(planar, planes);
    for (const int side : {kSource, kTarget}) {
      int64_t* tile = offsets + side * count;
      loops.list_offsets(side, starts);
      for (const int64_t *start = starts, *end = starts + loops.count(); start < end; ++start) {
        for (int64_t j = 0; j < along.size; j += span) {
          const int64_t first = std::min(j, along.size - span);
          for (int64_t k = 0; k < span; k += kPartBytes)
            *tile++ = *start + (first + k) * along.strides[side];
        }
      }
      std::fill_n(tile, count - used, tile[-1]);
    }
    tiles_ = {count, offsets + planar * count, offsets + packed * count, planes, pitch};
    batch_ = round_up(kBatchBytes / kPartBytes / std::min<int64_t>(width_, kPartBytes), kParts);
    tiles_.find_whole_vectors(width_);
    transpose_ = transpose_for(int(std::min<int64_t>(width_, kPartBytes)), packs_);
    return true;
  }
  return false;
}

int64_t BlockCopy::Pass::steps() const {
  return transpose_ ? ceil_div(tiles_.count, batch_) * ceil_div(width_, kPartBytes) : 0;
}

void BlockCopy::Pass::copy_runs(int axis, const uint8_t* source, uint8_t* target) const {
  const Axis<2>& loop = loops_[axis];
  if (axis == 1) return copy_runs_(run_, loops_, source, target);
  for (int64_t i = 0; i < loop.size; ++i) {
    copy_runs(axis - 1, source + i * loop.strides[kSource], target + i * loop.strides[kTarget]);
  }
}

void BlockCopy::Pass::operator()(const uint8_t* source, uint8_t* target,
                                 Prefetcher* prefetcher) const {
  if (!transpose_) return copy_runs(loops_.rank() - 1, source, target);
  const int64_t batch = prefetcher ? batch_ : tiles_.count;
  Tiles tiles = tiles_;
  for (int64_t first = 0; first < tiles_.count; first += batch) {
    tiles.count = std::min(batch, tiles_.count - first);
    tiles.planar = tiles_.planar + first;
    tiles.packed = tiles_.packed + first;
    for_each_span<kPartBytes>(width_, [&](int64_t k) {
      if (prefetcher) prefetcher->advance();
      tiles.planes = tiles_.planes + k;
      transpose_(tiles, source + (packs_ ? 0 : k), target + (packs_ ? k : 0));
    });
  }
}

// Plans two transposes, into a planar buffer and out of it. This serves copies where both sides are
// interleaved, as in a channels-last pixel shuffle of few channels.
bool BlockCopy::plan_through_planes(const Axes<2>& axes) {
  Axes<2> unpack = axes, pack = axes;
  const int along = longest(axes);
  int64_t stride = axes[along].size;
  for (int i = 0; i < axes.rank(); ++i) {
    if (i != along && axes[i].strides[kSource] == 0) {
      unpack[i].size = 1;
      continue;
    }
    unpack[i].strides[kTarget] = pack[i].strides[kSource] = i == along ? 1 : stride;
    if (i != along) stride *= axes[i].size;
  }
  if (!passes_[0].plan_tiles(unpack.simplified(kTarget)) || !passes_[1].plan_tiles(pack))
    return false;
  planes_ = scratch_.get<uint8_t>(axes.count());
  return true;
}

void BlockCopy::plan(Axes<2> block, int64_t element_size) {
  for (auto& axis : block) {
    for (int64_t& stride : axis.strides) stride *= element_size;
  }
  block.push_back({element_size, {1, 1}});
  const Axes<2> axes = block.simplified(kTarget);
  planes_ = nullptr;
  const bool has_long_runs = is_run(axes[0]) && axes[0].size >= 8;
  if (has_long_runs || !(passes_[0].plan_tiles(axes) || plan_through_planes(axes))) {
    passes_[0].plan_runs(axes);
  }
}

void BlockCopy::operator()(const uint8_t* source, uint8_t* target, Prefetcher* prefetcher) const {
  passes_[0](source, planes_ ? planes_ : target, prefetcher);
  if (planes_) passes_[1](planes_, target, prefetcher);
}

void Stage::plan(Use use, const Axes<1>& block, int row_rank, int64_t element_size,
                 bool always_buffered, const Axes<1>& copies) {
  const int tensor = use == kRead ? kSource : kTarget, buffer = 1 - tensor;
  Axes<2> move, rows;
  for (const auto& axis : copies) move.push_back({axis.size, {0, axis.strides[0]}});
  bool buffered = always_buffered || copies.rank();
  int64_t dense_stride = 1;
  for (int i = 0; i < block.rank(); ++i) {
    Axis<2> axis{block[i].size, {}};
    axis.strides[tensor] = block[i].strides[0];
    axis.strides[buffer] = dense_stride;
    move.push_back(axis);
    if (i >= row_rank) rows.push_back(axis);
    buffered |= i < row_rank && axis.size > 1 && axis.strides[tensor] != dense_stride;
    dense_stride *= axis.size;
  }
  buffered |= block.count() / rows.count() < kVectorBytes;

  row_offsets_ = offset_scratch_.get<int64_t>(rows.count());
  rows.list_offsets(buffered ? buffer : tensor, row_offsets_);
  for (int64_t row = 0, count = rows.count(); row < count; ++row) row_offsets_[row] *= element_size;
  held_ = buffer_ = nullptr;
  if (!buffered) return;
  buffer_ = buffer_scratch_.get<uint8_t>((block.count() + kVectorBytes) * element_size);
  copy_.plan(move, element_size);
}

}  // namespace qops::QOPS_ISA
