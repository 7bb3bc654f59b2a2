// Depthwise convolution. There are no input channels to sum over, so rows of the input are
// interleaved until each lane holds one channel's taps from several rows, which `dot` then sums.
#include "pack.h"
#include "parallel.h"
#include "result_writer.h"
#include "scratch.h"
#include "stage.h"

namespace qops::QOPS_ISA::products {
namespace {

constexpr int64_t kTilePixels = 1024;
constexpr int64_t kBandBytes = 64 << 10;

constexpr int kMostLines = 16;

// `zip` interleaves only within each 16-byte part of a vector. This permutation deals the lanes out
// to the parts beforehand, so that the zipped vectors come out in order.
struct SharesInTurn {
  static constexpr uint32_t at(int lane) {
    constexpr int kShare = 4 / kLaneDepth;
    return (lane % 4 / kShare * kParts + lane / 4) * kShare + lane % kShare;
  }
};

// Interleaves kLaneDepth rows: lane `i` of `line` gets operand `i` of each row.
void interleave(const Operand* const (&rows)[kLaneDepth], int64_t count, Sums* line) {
  const Operand* own[kLaneDepth];  // A copy, which the stores cannot alias.
  std::copy_n(rows, kLaneDepth, own);
  for (int64_t i = 0; i < count; i += kVectorDepth) {
    const auto row = [&](int r) {
      const Sums lanes = load<Sums>(own[r % kLaneDepth] + i);
      return Bytes(select_lanes<SharesInTurn>(lanes, lanes));
    };
    if constexpr (kByteOperands) {
      const Bytes a = row(0), b = row(1), c = row(2), d = row(3);
      for (const auto& [even, odd] : {std::pair{zip<false>(a, c), zip<false>(b, d)},
                                      std::pair{zip<true>(a, c), zip<true>(b, d)}}) {
        *line++ = Sums(zip<false>(even, odd));
        *line++ = Sums(zip<true>(even, odd));
      }
    } else {
      const Words a = Words(row(0)), b = Words(row(1));
      *line++ = Sums(zip<false>(a, b));
      *line++ = Sums(zip<true>(a, b));
    }
  }
}

// A sliding-window microkernel, for taps that are adjacent in the band. It loads each input once
// for all the pixels of a group that read it. `count` is at least kSlidePixels, and the last group
// may overlap the one before.
constexpr int kSlidePixels = 7;
template <int kTaps, int kStride>
void slide(const Microkernel& kernel, const uint8_t* first, int64_t count, uint32_t* target,
           Lookahead& lookahead) {
  const int64_t pitch = kernel.pitch, steps = kernel.step_count;
  // Go backwards, since the last vector of a narrow panel spills into the next pixel's sums.
  for (int v = kernel.vectors - 1; v >= 0; --v) {
    const Column column(const_cast<Sums*>(kernel.weights), kernel.vectors, steps, v);
    for_each_span<kSlidePixels>(count, [&](int64_t x) __attribute__((always_inline)) {
      if (const uint8_t* ahead = lookahead.take(2 * kLineBytes)) {
        __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + kLineBytes, 0, 2);
      }
      Sums sums[kSlidePixels], weights[kTaps];
#pragma GCC unroll 8
      for (Sums& sum : sums) sum = kernel.initial[v];
      int64_t step = 0;
      do {
#pragma GCC unroll 8
        for (int j = 0; j < kTaps; ++j) weights[j] = column[step + j];
        const uint8_t* source = first + kernel.steps[step] + 4 * (x * kStride * pitch + v * kLanes);
#pragma GCC unroll 32
        for (int i = 0; i < (kSlidePixels - 1) * kStride + kTaps; ++i) {
          const Sums codes = load<Sums>(source);
          source = pinned(source + 4 * pitch);
#pragma GCC unroll 8
          for (int p = 0; p < kSlidePixels; ++p) {
            const int j = i - p * kStride;
            if (j >= 0 && j < kTaps) sums[p] = dot(sums[p], codes, weights[j]);
          }
        }
      } while ((step += kTaps) < steps);
      uint32_t* own = target + x * pitch + v * kLanes;
#pragma GCC unroll 8
      for (int p = 0; p < kSlidePixels; ++p, own = pinned(own + pitch)) store(own, sums[p]);
    });
  }
}

// Returns the `slide` kernel for this window width and stride, or null if there is none.
decltype(&slide<3, 1>) slide_for(const Axis& columns) {
  const int64_t stride = columns.output_step();
  if (columns.tap_step() != 1 || stride > 2) return nullptr;
  if (columns.taps == 3) return stride == 1 ? slide<3, 1> : slide<3, 2>;
  if (columns.taps == 5) return stride == 1 ? slide<5, 1> : slide<5, 2>;
  return columns.taps == 7 && stride == 1 ? slide<7, 1> : nullptr;
}

}  // namespace

void multiply_depthwise(const Context& context, const Product& product) {
  const Steps steps(product, Reading::kOwnLane);
  const Panels panels(product, 1);
  const PackedWeights weights(context, product, panels, steps);
  if (context.purpose != Purpose::kRun) return;
  context.report(kDepthwise);
  const int64_t least_band = 16 * product.depth();
  const int64_t band_pixels =
      std::max<int64_t>(kBandBytes / sizeof(Operand) / panels[0].pitch, least_band);
  // Threads divide the rows as they did in the layer before, so most of a thread's input is still
  // in its own cache.
  const int64_t share = ceil_div(product.height(), ceil_div(context.threads, product.images()));
  const Tiling tiling(
      product.window, product.height(), product.width(), false,
      {std::min(kTilePixels, share * product.width()), std::min<int64_t>(share, 8), band_pixels});
  const Axis &rows = tiling.rows, &columns = tiling.columns;
  // A "line" is kLaneDepth rows of the band, interleaved. Later rows of the result need the same
  // line again, so a ring buffer keeps it until then, unless that takes more than kMostLines.
  const int64_t lines = ceil_div(rows.taps, kLaneDepth), line_step = kLaneDepth * rows.tap_step();
  const bool keeps = (lines - 1) * line_step < kMostLines;
  const int64_t ring = keeps ? (lines - 1) * line_step + 1 : lines;

  const auto slides = slide_for(columns);
  const int64_t tasks = product.images() * tiling.per_image() * panels.count();
  const int64_t task_work =
      rows.tile * columns.tile * panels[0].vectors() * (steps.count() + 12) * kVectorDepth;
  parallel_tasks(context, tasks, ceil_div(kThreadWork, task_work), [&](Ranges ranges) {
    ResultWriter write(product, panels);
    // Each byte of 16-bit codes has a band, a ring and a block of its own.
    const int bytes = product.bytes();
    const int64_t band_size = tiling.band_size(panels[0].pitch) + kVectorDepth;
    Operand* bands = scratch<Operand>(bytes * band_size);
    const int64_t line_vectors =
        ceil_div(columns.extent() * panels[0].pitch, kVectorDepth) * kLaneDepth;
    const int64_t ring_vectors = ring * line_vectors + kPanelVectors;
    Sums* rings = scratch<Sums>(bytes * ring_vectors);
    int32_t* step_offsets = scratch<int32_t>(steps.count());
    PackedWeights::Reader reader(weights);
    int32_t pixels[kTilePixels];
    Block blocks[2];
    Lookahead lookahead;
    for (int64_t task, previous = -2; (task = ranges.next()) >= 0; previous = task) {
      const int64_t index = task % panels.count();
      const Tile tile = tiling[task / panels.count()];
      const Panel panel = panels[index];
      Microkernel kernels[2];
      for (int byte = 0; byte < bytes; ++byte) {
        stage_tile(product.x, product.encoding(byte), tiling, tile,
                   {panel.first, panel.width, panel.pitch}, bands + byte * band_size);
        kernels[byte] = reader.microkernel(0, index, step_offsets, byte);
      }

      const int64_t pixel_bytes = 4 * panel.pitch, across = columns.output_step() * pixel_bytes;
      for (int64_t x = 0; x < tile.width; ++x) pixels[x] = int32_t(x * across);
      if (task != previous + 1 || index == 0)
        tiling.look_ahead(product.x, task / panels.count() + 1, lookahead = {});
      const int64_t row_size = columns.extent() * panel.pitch,
                    most = kernels[0].block_pixels() / kSlidePixels * kSlidePixels;
      int64_t held[kMostLines];
      std::fill_n(held, kMostLines, -1);
      for (int64_t y = 0; y < tile.height; ++y) {
        for (int64_t line = 0; line < lines; ++line) {
          const int64_t top = y * rows.output_step() + line * line_step;
          const int64_t slot = keeps ? uint32_t(top) % uint32_t(ring) : line;
          for (int64_t j = 0; j < columns.taps; ++j) {
            step_offsets[line * columns.taps + j] =
                int32_t(slot * line_vectors * kVectorBytes + j * columns.tap_step() * pixel_bytes);
          }
          if (keeps && std::exchange(held[slot], top) == top) continue;
          // Rows below the band have zero weights, so the last row can stand in for them.
          for (int byte = 0; byte < bytes; ++byte) {
            const Operand *band = bands + byte * band_size, *sources[kLaneDepth];
            for (int r = 0; r < kLaneDepth; ++r) {
              sources[r] = band + std::min(top + r * rows.tap_step(), rows.extent() - 1) * row_size;
            }
            interleave(sources, row_size, rings + byte * ring_vectors + slot * line_vectors);
          }
        }
        for (int64_t x = 0; x < tile.width; x += most) {
          const int64_t count = std::min(most, tile.width - x);
          const Pixel start{tile.start.image, tile.start.y + y, tile.start.x + x};
          write.prefetch(index, start, count);
          for (int byte = 0; byte < bytes; ++byte) {
            const auto* first = reinterpret_cast<uint8_t*>(rings + byte * ring_vectors);
            if (slides && count >= kSlidePixels) {
              slides(kernels[byte], first + pixels[x], count, blocks[byte].sums(), lookahead);
            } else {
              kernels[byte](first, pixels + x, count, blocks[byte].sums(), lookahead);
            }
          }
          write(index, blocks[0].sums(), start, count, bytes > 1 ? blocks[1].sums() : nullptr);
        }
      }
    }
  });
}

}  // namespace qops::QOPS_ISA::products
