// 3×3 convolution by Winograd's method: squares of 4×4 results, each from a patch of 6×6 codes.

#include "fingerprint.h"
#include "pack.h"
#include "parallel.h"
#include "result_writer.h"
#include "scratch.h"
#include "stage.h"
#include "winograd.h"

namespace qops::QOPS_ISA::products {
namespace {

using namespace winograd;

constexpr int kTileSquares = kEvenPixels;
constexpr int kRunSquares = 6;  // Side by side, whose results are written together.
constexpr int kWords = 2 * kLanes;

// For each of the 36 points, a row of numbers for each square. Strides are in vectors.
struct Points {
  Sums* data;
  int64_t point_stride, square_stride;

  // An odd stride spreads a square's points over the sets of the cache.
  Points(int64_t squares, int64_t vectors)
      : point_stride((squares * vectors) | 1), square_stride(vectors) {
    data = scratch<Sums>(kPoints * point_stride);
  }
};

// Counted in vector multiply-adds, with the other instructions and the reading of the transformed
// weights, which are eight times as large, at their measured cost.
bool saves_time(const Context& context, const Product& product, double direct_cost) {
  if (context.forced != kAnyMethod) return context.forced == kWinograd;
  const int64_t inputs = product.weight.sizes[1], vectors = ceil_div(product.channels(), kLanes);
  const int64_t squares =
      ceil_div(product.height(), kOutputs) * ceil_div(product.width(), kOutputs);
  const double products = double(kPoints * ceil_div(inputs, 2)) * step_cost(vectors);
  const double transforms = 250 * double(vectors + ceil_div(inputs, kWords));
  const double direct = Steps::cheapest(context, product).cost(product.channels()) * direct_cost;
  return double(squares) * (products + transforms) + 12 * products <
         double(product.height() * product.width()) * direct;
}

void transform_patch(const Operand* patch, int64_t row_size, int64_t inputs, uint16_t zero,
                     Sums* target, int64_t point_stride) {
  for (int64_t first = 0; first < inputs; first += kWords, ++target) {
    std::array<Words, kInputs> rows[kInputs];
#pragma GCC unroll 6
    for (int i = 0; i < kInputs; ++i) {
      const auto at = [&](int j) { return load_words(patch + i * row_size + j * inputs + first); };
      rows[i] = transform_codes({at(0), at(1), at(2), at(3), at(4), at(5)});
    }
    Sums* point = target;
#pragma GCC unroll 6
    for (int j = 0; j < kInputs; ++j) {
      auto column =
          transform_codes({rows[0][j], rows[1][j], rows[2][j], rows[3][j], rows[4][j], rows[5][j]});
      // Byte operands still hold their zero point. A constant reaches this one point alone.
      if (kByteOperands && j == 1) column[1] -= uint16_t(36 * zero);
#pragma GCC unroll 6
      for (int i = 0; i < kInputs; ++i, point += point_stride) *point = Sums(column[i]);
    }
  }
}

void transform_square(const Sums* points, int64_t point_stride, Panel panel, uint32_t* target,
                      int64_t row_stride) {
  // Backwards, since the last vector of a narrow panel reaches into the next pixel.
  for (int v = panel.vectors() - 1; v >= 0; --v) {
    std::array<Sums, kOutputs> columns[kInputs];
    const Sums* point = points + v;
#pragma GCC unroll 6
    for (int j = 0; j < kInputs; ++j, point += kInputs * point_stride) {
      const auto at = [&](int i) { return point[i * point_stride]; };
      columns[j] = transform_sums({at(0), at(1), at(2), at(3), at(4), at(5)});
    }
#pragma GCC unroll 4
    for (int i = 0; i < kOutputs; ++i) {
      const auto at = [&](int j) { return columns[j][i]; };
      const auto row = transform_sums({at(0), at(1), at(2), at(3), at(4), at(5)});
#pragma GCC unroll 4
      for (int j = 0; j < kOutputs; ++j) {
        store(target + i * row_stride + j * panel.pitch + v * kLanes, divide_by_576(row[j]));
      }
    }
  }
}

void transform_tile(const Product& product, const Tiling& tiling, const Tile& tile,
                    const Points& codes) {
  const int64_t inputs = product.weight.sizes[1], row_size = tiling.columns.extent() * inputs;
  const ScratchScope scope;
  Operand* band = scratch<Operand>(tiling.band_size(inputs));
  stage_tile(product.x, tiling, tile, {0, inputs, inputs}, band);
  const uint16_t zero = Encoding::of_codes(product.x).padding();
  Sums* target = codes.data;
  for (int64_t y = 0; y < tile.height; ++y) {
    for (int64_t x = 0; x < tile.width; ++x, target += codes.square_stride) {
      const Operand* patch = band + kOutputs * (y * row_size + x * inputs);
      transform_patch(patch, row_size, inputs, zero, target, codes.point_stride);
    }
  }
}

void write_tile(const Product& product, const ResultWriter& write, int64_t index, Panel panel,
                const Tile& tile, const Points& sums) {
  constexpr int kRowSums = (kRunSquares * kOutputs + 1) * kPanel;
  alignas(64) uint32_t rows[kOutputs][kRowSums];
  const int64_t run = kRunSquares * (kPanel / panel.pitch);
  for (int64_t y = 0; y < tile.height; ++y) {
    for (int64_t x = 0; x < tile.width; x += run) {
      const int64_t squares = std::min(run, tile.width - x);
      for (int64_t i = 0; i < squares; ++i) {
        transform_square(sums.data + (y * tile.width + x + i) * sums.square_stride,
                         sums.point_stride, panel, rows[0] + i * kOutputs * panel.pitch, kRowSums);
      }
      Pixel start{tile.start.image, (tile.start.y + y) * kOutputs, (tile.start.x + x) * kOutputs};
      const int64_t count = std::min(squares * kOutputs, product.width() - start.x);
      for (int i = 0; i < kOutputs && start.y < product.height(); ++i, ++start.y) {
        write(index, rows[i], start, count);
      }
    }
  }
}

}  // namespace

bool multiply_winograd(const Context& context, const Product& product, double direct_cost) {
  const qops_window& window = product.window;
  for (int i = 0; i < 2; ++i) {
    if (window.size[i] != 3 || window.stride[i] != 1 || window.dilation[i] != 1) return false;
  }
  if (!kHasWinograd || product.groups != 1 || !is_cacheable(product) ||
      uint32_t(unsigned_zero(product.x)) > 0xff || !saves_time(context, product, direct_cost)) {
    return false;
  }
  const Panels panels(product, 1);
  const Weights weights(context, product, panels);
  if (!weights.are_exact()) return false;
  if (context.purpose != Purpose::kRun) return true;
  context.report(kWinograd);

  // Its "pixels" are squares.
  const qops_window patches{
      {kInputs, kInputs}, {kOutputs, kOutputs}, {window.padding[0], window.padding[1]}, {1, 1}};
  const Tiling tiling(patches, ceil_div(product.height(), kOutputs),
                      ceil_div(product.width(), kOutputs), true, {kTileSquares, 1, INT64_MAX});
  const int64_t squares = tiling.rows.tile * tiling.columns.tile;
  const int64_t tasks = product.images() * tiling.per_image() * panels.count();
  const int64_t task_work =
      squares * kPoints * weights.steps() * panels[0].vectors() * kVectorDepth;
  parallel_tasks(context, tasks, ceil_div(kThreadWork, task_work), [&](Ranges ranges) {
    const ResultWriter write(product, panels);
    const Points codes(squares, ceil_div(product.weight.sizes[1], kWords));
    const Points sums(squares, panels[0].vectors());
    int32_t rows[kTileSquares], *step_offsets = scratch<int32_t>(weights.steps());
    for (int i = 0; i < squares; ++i) rows[i] = int32_t(i * codes.square_stride * kVectorBytes);
    for (int s = 0; s < weights.steps(); ++s) step_offsets[s] = 4 * s;
    for (int64_t task, held = -1; (task = ranges.next()) >= 0;) {
      const int64_t index = task % panels.count();
      const Tile tile = tiling[task / panels.count()];
      const bool is_new = std::exchange(held, task - index) != task - index;
      if (is_new) transform_tile(product, tiling, tile, codes);
      const Panel panel = panels[index];
      Lookahead lookahead;
      if (is_new) {
        const int64_t size = kOutputs * product.shuffle, top = tile.start.y * size,
                      left = tile.start.x * size;
        for (const qops_tensor* t : {&product.epilogue.residual, &product.out}) {
          lookahead.add(*t, tile.start.image, top, top + tile.height * size, left,
                        left + tile.width * size);
        }
      }
      if (index == panels.count() - 1)
        tiling.look_ahead(product.x, task / panels.count() + 1, lookahead);
      Microkernel multiply{Reading::kWordLane,
                           panel.vectors(),
                           sums.square_stride * kLanes,
                           weights.panel(index),
                           step_offsets,
                           weights.steps(),
                           {}};
      for (int point = 0; point < kPoints; ++point) {
        multiply(codes.data + point * codes.point_stride, rows, tile.height * tile.width,
                 sums.data + point * sums.point_stride, lookahead);
        multiply.weights += panel.vectors() * weights.steps();
      }
      write_tile(product, write, index, panel, tile, sums);
    }
  });
  return true;
}

}  // namespace qops::QOPS_ISA::products
