// The general product: an implicit GEMM of staged tiles by panels of weights.
#include "pack.h"
#include "parallel.h"
#include "result_writer.h"
#include "scratch.h"
#include "short/outliers.h"
#include "stage.h"

namespace qops::QOPS_ISA::products {
namespace {

constexpr int64_t kTilePixels = 1008;

Tiling choose_tiling(const Context& context, const Product& product, const Panels& panels,
                     const Steps& steps, const PackedWeights& weights) {
  const int64_t pixel_bytes = product.weight.sizes[1] * sizeof(Operand);
  // A large tile amortizes reading the weights. Weights that stay in the L2 cache need none, and a
  // small tile keeps the input cached too. Windows larger than 1×1 always take a large tile, which
  // has less halo.
  const bool small = product.depth() == product.weight.sizes[1] && weights.stay_close();
  int64_t pixels = small ? std::max<int64_t>(48, (8 << 10) / pixel_bytes / 48 * 48) : kTilePixels;
  if (context.threads > 1) {
    const int64_t all = product.images() * product.height() * product.width();
    pixels = std::min(pixels, std::max<int64_t>(96, all * panels.slabs() / (4 * context.threads)));
  }
  const int64_t least_band = 96 * product.window.size[0] * product.window.size[1];
  const int64_t band_pixels = std::max((256 << 10) / pixel_bytes, least_band);
  return Tiling(product.window, product.height(), product.width(), steps.joins_taps(),
                {std::min(pixels, kTilePixels), product.window.size[0] > 1 ? 4 : 1, band_pixels});
}

// Each step's distance in bytes from its pixel's place in the band.
const int32_t* list_steps(const Product& product, const Steps& steps, const Tiling& tiling) {
  int32_t* const offsets = scratch<int32_t>(steps.count());
  int32_t* next = offsets;
  const int64_t per_run = steps.per_run(), step_bytes = steps.depth() * sizeof(Operand);
  for (int64_t i = 0; i < tiling.rows.taps; ++i) {
    for (int64_t j = 0; j < (steps.joins_taps() ? 1 : tiling.columns.taps); ++j) {
      const int64_t tap =
          i * tiling.rows.tap_step() * tiling.columns.extent() + j * tiling.columns.tap_step();
      const int64_t run = tap * product.weight.sizes[1] * sizeof(Operand);
      for (int64_t s = 0; s < per_run; ++s) *next++ = int32_t(run + s * step_bytes);
    }
  }
  return offsets;
}

// Each pixel's place in the band, in bytes.
void list_pixels(const Tiling& tiling, const Tile& tile, int64_t pixel_bytes, int32_t* offsets) {
  const int64_t down = tiling.rows.output_step() * tiling.columns.extent() * pixel_bytes;
  const uint32_t across = uint32_t(tiling.columns.output_step() * pixel_bytes);
  const uint32_t width = uint32_t(tile.width);
  for (int64_t y = 0; y < tile.height; ++y, offsets += width) {
    for (uint32_t x = 0; x < width; ++x) offsets[x] = int32_t(uint32_t(y * down) + x * across);
  }
}

// Stages each 16-bit code as one word operand, so that one multiplication serves both bytes.
// Returns false if operands are bytes, if a code may have wrapped, or if the sums might overflow.
bool stage_whole_codes(const Product& product, const Tiling& tiling, const Tile& tile,
                       Channels channels, Operand* band) {
  if (kByteOperands) return false;
  const int64_t size = tiling.band_size(channels.pitch) / kVectorDepth * kVectorDepth;
  const int64_t rows = tiling.rows.extent() * tiling.columns.extent() * channels.pitch;
  // A tile at the edge fills only part of the band. Clear the rest, which the scan below reads too.
  const bool is_small = tile.height * tile.width < tiling.rows.tile * tiling.columns.tile;
  if (is_small) std::fill_n(band, rows, 0);
  stage_tile(product.x, Encoding::of_words(product.x), tiling, tile, channels, band);
  std::fill(band + rows, band + size, 0);
  Magnitudes found;
  for (int64_t i = 0; i < size; i += kVectorDepth) found.add(load<Words>(band + i));
  // A code that wrapped when its zero point was subtracted has at least this magnitude.
  const int64_t wrapped = 32768 - std::abs(zero_point(product.x));
  return found.largest() < std::min(wrapped, INT32_MAX / (255 * product.depth()));
}

}  // namespace

void multiply_tiles(const Context& context, const Product& product, const ShortPlan& plan) {
  const int64_t inputs = product.weight.sizes[1];
  const Steps steps = Steps::cheapest(context, product);
  const Panels panels(product, product.groups, true,
                      steps.reading() == Reading::kSplitLanes ? kSplitChannels : 1);
  const PackedWeights weights(context, product, panels, steps, plan);
  if (context.purpose != Purpose::kRun) return;
  context.report(plan.span ? (plan.weight_offset ? kCentredSums : kShortSums)
                           : (steps.matrix_steps() ? kMatrixUnit : kTiles));
  const Tiling tiling = choose_tiling(context, product, panels, steps, weights);

  // A task is one slab of one tile. Consecutive tasks of a tile reuse its staged band.
  const int64_t slabs = panels.slabs(), tasks = product.images() * tiling.per_image() * slabs;
  const int64_t task_work = tiling.rows.tile * tiling.columns.tile * steps.vectors(panels.slab(0)) *
                            (steps.count() + 8) * kVectorDepth;
  parallel_tasks(context, tasks, ceil_div(kThreadWork, task_work), [&](Ranges ranges) {
    ResultWriter write(product, panels);
    const int32_t* step_offsets = list_steps(product, steps, tiling);
    Outliers outliers(plan, inputs);
    const MatrixUnit unit(steps.matrix_steps());
    const int64_t across = tiling.columns.output_step() * inputs;
    // When 16-bit codes are split into bytes, each byte has its own band and block of sums.
    Operand* bands[2] = {};
    for (int byte = 0; byte < product.bytes(); ++byte) {
      bands[byte] = scratch<Operand>(tiling.band_size(inputs) + unit.kPixelsOverread * across);
    }
    int bytes = 1;
    Block blocks[2];
    Microkernel kernels[2][kWidestSlab / kPanel + 1];
    PackedWeights::Reader reader(weights);
    int32_t pixels[kTilePixels];
    Tile tile{};
    for (int64_t task, previous = -2, index = 0; (task = ranges.next()) >= 0; previous = task) {
      const bool jumped = task != previous + 1;
      index = jumped ? task % slabs : index + 1 < slabs ? index + 1 : 0;
      const bool same_tile = previous >= task - index && previous < task - index + slabs;
      if (!same_tile) {
        const Tile last = std::exchange(tile, tiling[task / slabs]);
        if (tile.width != last.width || tile.height > last.height) {
          list_pixels(tiling, tile, inputs * sizeof(Operand), pixels);
        }
      }
      if (!same_tile || (product.groups > 1 && (jumped || index % panels.per_group() == 0))) {
        const Channels channels{index / panels.per_group() * inputs, inputs, inputs};
        // A tile at the edge fills only part of the band. Stale codes could pass for outliers.
        if (plan.weight_offset && tile.height * tile.width < tiling.rows.tile * tiling.columns.tile)
          std::fill_n(bands[0], tiling.band_size(inputs), plan.centre);
        const bool is_whole =
            is_wide(product.x) && stage_whole_codes(product, tiling, tile, channels, bands[0]);
        bytes = is_whole ? 1 : product.bytes();
        for (int byte = 0; !is_whole && byte < bytes; ++byte) {
          stage_tile(product.x, product.encoding(byte), tiling, tile, channels, bands[byte]);
        }
        if constexpr (kHasShortSums) {
          const int64_t band_pixels = tiling.rows.extent() * tiling.columns.extent();
          outliers.take(reinterpret_cast<uint8_t*>(bands[0]), band_pixels);
          outliers.place(pixels, tile.height * tile.width, step_offsets, steps.count());
        }
      }
      for (int byte = 0; byte < bytes; ++byte) {
        for (int i = 0; i < panels.per_slab(); ++i) {
          Microkernel& kernel = kernels[byte][i];
          kernel = reader.microkernel(tile.start.image, index + i, step_offsets, byte);
          kernel.span = plan.span;
          if (steps.matrix_steps()) kernel.unit = &unit, kernel.pixel_stride = across;
        }
      }
      Lookahead lookahead;
      const int64_t next = index + 1 < slabs ? index + 1 : 0;
      if (!weights.stay_close()) weights.look_ahead(tile.start.image, next, lookahead);
      if (next == 0) tiling.look_ahead(product.x, task / slabs + 1, lookahead);

      // A line is a run of pixels that are evenly spaced in the result.
      const bool joined = write.rows_join() && tile.width == tiling.columns.outputs;
      const int64_t line = joined ? tile.height * tile.width : tile.width;
      const int64_t most = kernels[0][0].block_pixels();
      for (int64_t y = 0; y < (joined ? 1 : tile.height); ++y) {
        for (int64_t x = 0, count; x < line; x += count) {
          count = std::min(most, line - x);
          // Shorten this block if the last one would otherwise be too short for a register tile.
          if (line - x > most && line - x < most + 8) count -= kEvenPixels / 2;
          const Pixel start{tile.start.image, tile.start.y + y, tile.start.x + x};
          const int64_t first = y * line + x;
          write.prefetch(index, start, count);
          for (int byte = 0; byte < bytes; ++byte) {
            // Go backwards, since the last vector of a slab spills into the next pixel's sums.
            for (int i = panels.per_slab() - 1; i >= 0; --i) {
              Microkernel& multiply = kernels[byte][i];
              uint32_t* const sums = blocks[byte].sums() + i * kPanel;
              if (plan.weight_offset) multiply.corrections = outliers.corrections() + first;
              multiply(bands[byte], pixels + first, count, sums, lookahead);
              if constexpr (kHasShortSums) outliers.add(multiply, first, count, sums);
            }
          }
          write(index, blocks[0].sums(), start, count, bytes > 1 ? blocks[1].sums() : nullptr);
        }
      }
    }
  });
}

}  // namespace qops::QOPS_ISA::products

#ifdef QOPS_SHORT_SUMS
namespace qops::QOPS_ISA {

// The entry point of the build with short sums, which `ShortSums::multiply` calls.
void multiply_short_sums(const Context& context, const Args& args, int64_t weight_image_stride,
                         const ShortPlan& plan) {
  products::multiply_tiles(context, {args, weight_image_stride}, plan);
}

}  // namespace qops::QOPS_ISA
#endif
