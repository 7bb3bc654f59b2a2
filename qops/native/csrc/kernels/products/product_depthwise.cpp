// Depthwise convolution. With no channels to sum over, a lane holds taps from several rows.
#include "pack.h"
#include "parallel.h"
#include "result_writer.h"
#include "scratch.h"
#include "stage.h"

namespace qops::QOPS_ISA::products {
namespace {

constexpr int64_t kTilePixels = 1024;
constexpr int64_t kBandBytes = 64 << 10;

// Lane `i` of `line` gets operand `i` of each of `rows` rows, which lie `stride` apart.
template <int kRows = kLaneDepth>
void interleave(const Operand* first, int64_t stride, int64_t rows, int64_t count, Sums* line) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return interleave<kRows - 1>(first, stride, rows, count, line);
  }
#ifdef __AVX512VNNI__
  if constexpr (kRows > 1) {
    // Zipping works within parts, so each part first gets the four bytes of each result in turn.
    const Sums order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    for (int64_t i = 0; i < count; i += kVectorBytes) {
      Bytes row[4] = {};
      for (int r = 0; r < kRows; ++r)
        row[r] = Bytes(permute_lanes(load<Sums>(first + r * stride + i), order));
      for (const auto& [even, odd] :
           {std::pair{zip<false>(row[0], row[2]), zip<false>(row[1], row[3])},
            std::pair{zip<true>(row[0], row[2]), zip<true>(row[1], row[3])}}) {
        *line++ = Sums(zip<false>(even, odd));
        *line++ = Sums(zip<true>(even, odd));
      }
    }
    return;
  }
#endif
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes) {
    Sums lanes{};
    for (int row = 0; row < kRows; ++row) {
      lanes |= widen_operands(first + row * stride + i) << (8 * sizeof(Operand) * row);
    }
    *line++ = lanes;
  }
}

}  // namespace

void multiply_depthwise(const Context& context, const Product& product) {
  const Steps steps(product, Reading::kOwnLane);
  const Panels panels(product, 1);
  const PackedWeights weights(context, product, panels, steps);
  if (context.purpose != Purpose::kRun) return;
  const int64_t least_band = 16 * product.depth();
  const int64_t band_pixels =
      std::max<int64_t>(kBandBytes / sizeof(Operand) / panels[0].pitch, least_band);
  // Threads share out rows, as in the layer before, and so find most of their input in their cache.
  const int64_t share = ceil_div(product.height(), ceil_div(context.threads, product.images()));
  const Tiling tiling(
      product.window, product.height(), product.width(), false,
      {std::min(kTilePixels, share * product.width()), std::min<int64_t>(share, 8), band_pixels});
  const Axis &rows = tiling.rows, &columns = tiling.columns;
  const int64_t lines = ceil_div(rows.taps, kLaneDepth);

  const int64_t tasks = product.images() * tiling.per_image() * panels.count();
  const int64_t task_work =
      rows.tile * columns.tile * panels[0].vectors() * (steps.count() + 12) * kVectorDepth;
  parallel_tasks(context, tasks, ceil_div(kThreadWork, task_work), [&](Ranges ranges) {
    const ResultWriter write(product, panels);
    Operand* band = scratch<Operand>(tiling.band_size(panels[0].pitch));
    const int64_t line_vectors = ceil_div(columns.extent() * panels[0].pitch, kLanes);
    Sums* interleaved = scratch<Sums>(lines * line_vectors + kPanelVectors);
    int32_t* step_offsets = scratch<int32_t>(steps.count());
    PackedWeights::Reader reader(weights);
    int32_t pixels[kTilePixels];
    Block block;
    Lookahead lookahead;
    for (int64_t task, previous = -2; (task = ranges.next()) >= 0; previous = task) {
      const int64_t index = task % panels.count();
      const Tile tile = tiling[task / panels.count()];
      const Panel panel = panels[index];
      stage_tile(product.x, tiling, tile, {panel.first, panel.width, panel.pitch}, band);

      const int64_t pixel_bytes = 4 * panel.pitch, across = columns.output_step() * pixel_bytes;
      for (int64_t x = 0; x < tile.width; ++x) pixels[x] = int32_t(x * across);
      for (int64_t line = 0; line < lines; ++line) {
        for (int64_t j = 0; j < columns.taps; ++j) {
          step_offsets[line * columns.taps + j] =
              int32_t(line * line_vectors * kVectorBytes + j * columns.tap_step() * pixel_bytes);
        }
      }
      const Microkernel multiply = reader.microkernel(0, index, step_offsets);
      if (task != previous + 1 || index == 0)
        tiling.look_ahead(product.x, task / panels.count() + 1, lookahead = {});
      const int64_t row_size = columns.extent() * panel.pitch, most = multiply.block_pixels();
      const int64_t tap_stride = rows.tap_step() * row_size;
      for (int64_t y = 0; y < tile.height; ++y) {
        const Operand* top = band + y * rows.output_step() * row_size;
        for (int64_t line = 0; line < lines; ++line) {
          interleave(top + line * kLaneDepth * tap_stride, tap_stride,
                     rows.taps - line * kLaneDepth, row_size, interleaved + line * line_vectors);
        }
        for (int64_t x = 0; x < tile.width; x += most) {
          const int64_t count = std::min(most, tile.width - x);
          const Pixel start{tile.start.image, tile.start.y + y, tile.start.x + x};
          write.prefetch(index, start, count);
          multiply(interleaved, pixels + x, count, block.vectors, lookahead);
          write(index, block.sums(), start, count);
        }
      }
    }
  });
}

}  // namespace qops::QOPS_ISA::products
