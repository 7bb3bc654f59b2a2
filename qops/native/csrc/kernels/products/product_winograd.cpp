// 3×3 convolution by Winograd's method: squares of 4×4 results, each from a patch of 6×6 codes.

#include "fingerprint.h"
#include "pack.h"
#include "parallel.h"
#include "result_writer.h"
#include "winograd_codes.h"

namespace qops::QOPS_ISA::products {
namespace {

using namespace winograd;

constexpr int64_t kSmallWeights = 64 * 64 * 9;

// Squares that lie side by side are written as one run. This is the most sums in a pixel row of it.
constexpr int kRunSums = std::max(24 * kPanel, 8 * kWidestSlab);

// Whether Winograd's method beats direct convolution. Costs are in vector multiply-adds, with
// measured factors for the transforms and for reading the transformed weights, which are eight
// times as large as the original ones.
bool saves_time(const Context& context, const Product& product, double direct_cost) {
  if (context.forced != kAnyMethod) return context.forced == kWinograd;
  const int64_t inputs = product.weight.sizes[1], vectors = ceil_div(product.channels(), kLanes);
  const int64_t squares =
      ceil_div(product.height(), kOutputs) * ceil_div(product.width(), kOutputs);
  const double products = double(kPoints * ceil_div(inputs, 2)) * step_cost(vectors);
  const double transforms = 250 * double(vectors + ceil_div(inputs, kWords) * product.bytes());
  const double direct = Steps::cheapest(context, product).cost(product.channels()) * direct_cost *
                        (kByteOperands ? product.bytes() : 1);
  return double(squares) * (products + transforms) + 12 * products <
         double(product.height() * product.width()) * direct;
}

// Applies the output transform to one square's 36 sums, for all of the slab's channels. The two
// passes stay loops, since unrolled they would need more registers than there are.
void transform_square(const Sums* points, int64_t point_stride, Panel slab, uint32_t* target,
                      int64_t row_stride) {
  // Go backwards, since the last vector of a slab spills into the next pixel's sums.
  for (int v = slab.vectors() - 1; v >= 0; --v) {
    Sums rows[kOutputs][kInputs];
    const Sums* point = points + v;
#pragma GCC unroll 1
    for (int j = 0; j < kInputs; ++j, point += kInputs * point_stride) {
      const auto at = [&](int i) { return point[i * point_stride]; };
      const auto column = transform_sums({at(0), at(1), at(2), at(3), at(4), at(5)});
#pragma GCC unroll 4
      for (int i = 0; i < kOutputs; ++i) rows[i][j] = column[i];
    }
    uint32_t* pixels = target + v * kLanes;
#pragma GCC unroll 1
    for (int i = 0; i < kOutputs; ++i, pixels += row_stride) {
      const auto at = [&](int j) { return rows[i][j]; };
      const auto row = transform_sums({at(0), at(1), at(2), at(3), at(4), at(5)});
#pragma GCC unroll 4
      for (int j = 0; j < kOutputs; ++j) store(pixels + j * slab.pitch, divide_by_576(row[j]));
    }
  }
}

// Runs one GEMM for each of the 36 points, of the tile's squares by one panel, and adds the
// products of any carries. The panel's sums start at vector number `vector` of the slab.
void multiply_panel(Microkernel multiply, const Codes& codes, const int32_t* rows, int64_t squares,
                    const Points* sums, int vector, Lookahead& lookahead) {
  const auto lanes = [](Sums* first) { return reinterpret_cast<uint32_t*>(first); };
  Sums products[kTileSquares][kPanelVectors];
  for (int point = 0; point < kPoints; ++point) {
    multiply.pitch = sums[0].square_stride * kLanes;
    for (int byte = 0; byte < codes.bytes(); ++byte) {
      multiply(codes.points(byte).at(point), rows, squares, lanes(sums[byte].at(point) + vector),
               lookahead);
    }
    if (const uint32_t carrying = codes.carrying(point)) {
      int32_t picked[kTileSquares], count = 0;
      for (uint32_t rest = carrying; rest; rest &= rest - 1)
        picked[count++] = rows[__builtin_ctz(rest)];
      multiply.pitch = kPanel;
      multiply(codes.carries().at(point), picked, count, lanes(products[0]), lookahead);
      for (uint32_t rest = carrying, i = 0; rest; rest &= rest - 1, ++i) {
        Sums* const target = sums[0].at(point, __builtin_ctz(rest)) + vector;
        for (int v = 0; v < multiply.vectors; ++v) target[v] += products[i][v] << 16;
      }
    }
    multiply.weights += multiply.vectors * multiply.step_count;
  }
}

// Applies the output transform to a tile's sums, and passes them to the epilogue row by row.
void write_tile(const Product& product, ResultWriter& write, int64_t index, Panel slab,
                const Tile& tile, const Points* sums, int bytes) {
  constexpr int kRowSums = kRunSums + 2 * kPanel;
  alignas(64) uint32_t rows[2][kOutputs][kRowSums];
  const int64_t run = kRunSums / kOutputs / slab.pitch;
  for (int64_t y = 0; y < tile.height; ++y) {
    for (int64_t x = 0; x < tile.width; x += run) {
      const int64_t squares = std::min(run, tile.width - x);
      for (int byte = 0; byte < bytes; ++byte) {
        for (int64_t i = 0; i < squares; ++i) {
          transform_square(sums[byte].at(0, y * tile.width + x + i), sums[byte].point_stride, slab,
                           rows[byte][0] + i * kOutputs * slab.pitch, kRowSums);
        }
      }
      Pixel start{tile.start.image, (tile.start.y + y) * kOutputs, (tile.start.x + x) * kOutputs};
      const int64_t count = std::min(squares * kOutputs, product.width() - start.x);
      for (int i = 0; i < kOutputs && start.y < product.height(); ++i, ++start.y) {
        write(index, rows[0][i], start, count, bytes > 1 ? rows[1][i] : nullptr);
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
  if (!kHasWinograd || product.groups != 1 || !is_cacheable(product) || !product.has_usual_zero() ||
      !saves_time(context, product, direct_cost)) {
    return false;
  }
  const Panels panels(product, 1, true);
  const Weights weights(context, product, panels);
  if (!weights.are_exact()) return false;
  if (context.purpose != Purpose::kRun) return true;
  context.report(kWinograd);

  // Tile the result as if by a 6×6 convolution of stride 4, each of whose pixels is one square.
  const qops_window patches{
      {kInputs, kInputs}, {kOutputs, kOutputs}, {window.padding[0], window.padding[1]}, {1, 1}};
  // Small weights need no large tile to amortize reading them, and a smaller tile's points fit the
  // cache better.
  const bool are_small = product.channels() * product.depth() <= kSmallWeights;
  const TileSize size{are_small ? kTileSquares * 3 / 4 : kTileSquares, 1, INT64_MAX};
  const Tiling tiling(patches, ceil_div(product.height(), kOutputs),
                      ceil_div(product.width(), kOutputs), true, size);
  const int64_t squares = tiling.rows.tile * tiling.columns.tile;
  const int64_t slabs = panels.slabs(), tasks = product.images() * tiling.per_image() * slabs;
  const int vectors = panels.slab(0).vectors();
  const int64_t task_work = squares * kPoints * weights.steps() * vectors * kVectorDepth;
  parallel_tasks(context, tasks, ceil_div(kThreadWork, task_work), [&](Ranges ranges) {
    ResultWriter write(product, panels);
    Codes codes(product, tiling, weights.norm());
    Points sums[2];
    for (int byte = 0; byte < product.bytes(); ++byte) sums[byte] = Points(squares, vectors);
    int32_t rows[kTileSquares], *step_offsets = scratch<int32_t>(weights.steps());
    const int64_t row_bytes = codes.points(0).square_stride * kVectorBytes;
    for (int i = 0; i < squares; ++i) rows[i] = int32_t(i * row_bytes);
    for (int s = 0; s < weights.steps(); ++s) step_offsets[s] = 4 * s;
    for (int64_t task, held = -1; (task = ranges.next()) >= 0;) {
      const int64_t index = task % slabs;
      const Tile tile = tiling[task / slabs];
      Lookahead lookahead;
      if (index == slabs - 1) tiling.look_ahead(product.x, task / slabs + 1, lookahead);
      if (std::exchange(held, task - index) != task - index) {
        codes.transform(tile);
        const Pixel start{tile.start.image, tile.start.y * kOutputs, tile.start.x * kOutputs};
        write.look_ahead(start, tile.height * kOutputs, tile.width * kOutputs, lookahead);
      }
      for (int i = 0; i < panels.per_slab(); ++i) {
        const Microkernel multiply{Reading::kWordLane,
                                   panels[index + i].vectors(),
                                   0,
                                   weights.panel(index + i),
                                   step_offsets,
                                   weights.steps(),
                                   {}};
        multiply_panel(multiply, codes, rows, tile.height * tile.width, sums, i * kPanelVectors,
                       lookahead);
      }
      write_tile(product, write, index, panels.slab(index), tile, sums, codes.bytes());
    }
  });
  return true;
}

}  // namespace qops::QOPS_ISA::products
