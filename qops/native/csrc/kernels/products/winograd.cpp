#include "winograd.h"

#include <cmath>
#include <cstdlib>
#include <optional>

#include "fingerprint.h"
#include "microkernel.h"
#include "parallel.h"

namespace qops::QOPS_ISA::products::winograd {
namespace {

using Window = std::array<int32_t, 9>;

// Calls `visit(input, window)` with a filter's 3×3 weights for each input channel, with the zero
// point subtracted.
template <typename Visit>
void each_window(const Product& product, int64_t channel, Visit visit) {
  const qops_tensor& weight = product.weight;
  const int32_t zero = unsigned_zero(weight, channel);
  for (int64_t input = 0; input < weight.sizes[1]; ++input) {
    Window window;
    for (int i = 0; i < 9; ++i) {
      window[i] = (*address(weight, channel, input, i / 3, i % 3) ^ sign_flip(weight)) - zero;
    }
    visit(input, window);
  }
}

// Returns the largest Euclidean norm of any filter, or nothing if a transformed weight or a sum
// could overflow.
std::optional<float> largest_norm(const Product& product) {
  int64_t most_squares = 0;
  constexpr int32_t kLargest = INT16_MAX / (12 * 12);  // Each pass grows a weight up to 12-fold.
  for (int64_t channel = 0; channel < product.channels(); ++channel) {
    int64_t sum = 0, squares = 0;
    int32_t largest = 0;
    each_window(product, channel, [&](int64_t, const Window& window) {
      for (int32_t w : window) {
        sum += std::abs(w), squares += int64_t{w} * w, largest = std::max(largest, std::abs(w));
      }
    });
    if (sum > kMostWeightSum || largest > kLargest) return std::nullopt;
    most_squares = std::max(most_squares, squares);
  }
  return std::sqrt(float(most_squares));
}

void pack(const Product& product, const Panels& panels, Panel panel, int64_t steps, Sums* target) {
  const int64_t point_vectors = panel.vectors() * steps;
  std::fill_n(target, kPoints * point_vectors, Sums{});
  for (int slot = 0; slot < panel.width; ++slot) {
    const Column column(target, panel.vectors(), steps, slot / kLanes);
    each_window(product, panels.channel(panel.first + slot), [&](int64_t input, const Window& w) {
      const std::array<int32_t, kInputs> rows[] = {transform_weights(w[0], w[1], w[2]),
                                                   transform_weights(w[3], w[4], w[5]),
                                                   transform_weights(w[6], w[7], w[8])};
      for (int j = 0; j < kInputs; ++j) {
        const auto points = transform_weights(rows[0][j], rows[1][j], rows[2][j]);
        for (int i = 0; i < kInputs; ++i) {
          Sums& step = (&column[input / 2])[(j * kInputs + i) * point_vectors];
          step[slot % kLanes] |= uint32_t{uint16_t(points[i])} << (input % 2 * 16);
        }
      }
    });
  }
}

}  // namespace

Weights::Weights(const Context& context, const Product& product, const Panels& panels)
    : steps_(ceil_div(product.weight.sizes[1], 2)),
      panel_vectors_(kPoints * panels[0].vectors() * steps_) {
  const auto fill = [&](void* target) {
    const std::optional<float> norm = largest_norm(product);
    store(target, Floats{norm ? 1.0f : 0.0f, norm.value_or(0)});
    parallel_for(context, norm ? panels.count() : 0, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        pack(product, panels, panels[i], steps_, panel_in(target, i));
      }
    });
  };
  const int64_t bytes = (1 + panels.count() * panel_vectors_) * kVectorBytes;
  packed_ = packed_copy(context, product, panels, kPoints, bytes, fill);
}

}  // namespace qops::QOPS_ISA::products::winograd
