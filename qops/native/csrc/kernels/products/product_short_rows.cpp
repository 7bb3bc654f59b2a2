// The GEMM for very small N and K. One vector holds several rows of x, and another holds all of
// those rows' sums, so that few lanes are idle.
#include "parallel.h"
#include "result_writer.h"
#include "stage.h"

namespace qops::QOPS_ISA::products {
namespace {

constexpr int kMostDepth = 16;
constexpr int kMostSteps = kMostDepth / kLaneDepth + 1;
constexpr int kUnroll = 8;
constexpr int kChunkOperands = 4096;

// The permutation and the weights for each step. Each lane computes one (row, column) sum, and at
// each step the permutation hands it the next lane of its row. A row may start in the middle of a
// lane: its weights are shifted to match, with zeros against the neighbouring rows' codes.
struct Plan {
  Sums lanes[kMostSteps] = {}, weights[kMostSteps] = {}, initial{};
  int steps = 0;

  Plan(const Product& product, int64_t image, int rows) {
    const int columns = int(product.channels()), depth = int(product.depth());
    Operand operands[kMostSteps][kVectorDepth] = {};
    for (int column = 0; column < columns; ++column) {
      const Encoding encode = Encoding::of_weights(product.weight, column);
      const uint8_t* filter = product.filter(image, column);
      for (int row = 0; row < rows; ++row) {
        const int lane = row * columns + column, shift = row * depth % kLaneDepth;
        lanes[0][lane] = row * depth / kLaneDepth;
        for (int k = 0; k < depth; ++k) {
          operands[(shift + k) / kLaneDepth][lane * kLaneDepth + (shift + k) % kLaneDepth] =
              encode(Operand{filter[k * product.weight.strides[1]]});
        }
        steps = std::max(steps, int(ceil_div(shift + depth, kLaneDepth)));
      }
    }
    const Operands padding = Operands{} + Encoding::of_codes(product.x).padding();
    for (int step = 0; step < steps; ++step) {
      lanes[step] = lanes[0] + step;
      weights[step] = load<Sums>(operands[step]);
      initial -= dot(Sums{}, Sums(padding), weights[step]);
    }
  }
};

// Multiplies `vectors` vectors of rows. It may read and write up to kUnroll vectors past the end.
void multiply(const Plan& plan, const Operand* x, int64_t x_stride, uint32_t* target,
              int64_t target_stride, int64_t vectors) {
  const int steps = plan.steps;
  for (int64_t first = 0; first < vectors; first += kUnroll) {
    Sums codes[kUnroll], sums[kUnroll];
#pragma GCC unroll 8
    for (int i = 0; i < kUnroll; ++i, x += x_stride)
      codes[i] = load<Sums>(x), sums[i] = plan.initial;
    int step = 0;
    do {
#pragma GCC unroll 8
      for (int i = 0; i < kUnroll; ++i) {
        sums[i] = dot(sums[i], permute_lanes(codes[i], plan.lanes[step]), plan.weights[step]);
      }
    } while (++step < steps);
#pragma GCC unroll 8
    for (int i = 0; i < kUnroll; ++i, target += target_stride) store(target, sums[i]);
  }
}

}  // namespace

bool has_short_rows(const Product& product) {
  // Vectors under 8 lanes have no fast permutation, and building a `Plan` pays only for many rows.
  return kLanes >= 8 && product.channels() <= kLanes / 2 &&
         product.depth() <= std::min(kMostDepth, kVectorDepth / 2) && product.width() >= 64;
}

void multiply_short_rows(const Context& context, const Product& product) {
  const Panels panels(product, 1);
  const Encoding encode = Encoding::of_codes(product.x);
  const int64_t columns = product.channels(), depth = product.depth(), height = product.width();
  const int64_t rows = std::min(kLanes / columns, kVectorDepth / depth);  // Per vector.
  const int64_t most = std::min(kChunkOperands / depth, kBlockSums / columns);
  const int64_t chunk = most / (rows * kUnroll) * (rows * kUnroll),
                chunks = ceil_div(height, chunk);

  parallel_for(context, product.images() * chunks, 16, [&](int64_t begin, int64_t end) {
    alignas(64) Operand staged[kChunkOperands + kVectorDepth];
    ResultWriter write(product, panels);
    Block block;
    for (int64_t task = begin; task < end;) {
      const int64_t image = task / chunks;
      const Plan plan(product, image, int(rows));
      for (int64_t row = task % chunks * chunk; row < height && task < end; row += chunk, ++task) {
        const Pixel start{image, 0, row};
        const int64_t count = std::min(chunk, height - row);
        stage_pixels(product.x, encode, start, 1, count, {0, depth, depth}, staged);
        multiply(plan, staged, rows * depth, block.sums(), rows * columns, ceil_div(count, rows));
        write(0, block.sums(), start, count);
      }
    }
  });
}

}  // namespace qops::QOPS_ISA::products
