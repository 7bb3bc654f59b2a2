// The dynamically quantized GEMM of the LSTM: rows of floats, each quantized with its own scale,
// times int8 weights that are packed once.
#pragma once

#include <memory>
#include <vector>

#include "float_row.h"
#include "microkernel.h"
#include "scratch.h"

namespace qops::QOPS_ISA::products {

// Up to kMost rows of floats, each quantized symmetrically to ±127 and stored as operands.
class RoundedRows {
 public:
  static constexpr int kMost = kBlockSums / kPanel;

  RoundedRows(int64_t capacity, int64_t depth);

  // Quantizes `row` and stores it as row number `index`.
  void set(int64_t index, FloatRow row);

 private:
  friend class PackedMatrix;

  int64_t pitch_;
  Operand* operands_;
  int32_t places_[kMost];  // Each row's offset in `operands_`, in bytes.
  uint32_t totals_[kMost];
  float scales_[kMost];
};

// An int8 weight matrix, packed for the microkernel, with its scales, zero points and bias.
class PackedMatrix {
 public:
  using Values = Floats[kPanelVectors];

  // With `gates`, the output channels are an LSTM's four gates, one after the other, and a panel's
  // four vectors hold the four gates of the same cells. `rows` is the most that a call multiplies.
  PackedMatrix(const Context& context, const Matrix& matrix, bool gates, int64_t rows);

  int64_t panels() const { return panels_; }

  // Calls `finish(panel, row, values)` with the dequantized products plus the bias. Lanes past the
  // last channel are finite whenever the others are. Alternating `backwards` from call to call
  // starts each with the panels that are still in the CPU's cache.
  template <typename Finish>
  void multiply(const RoundedRows& rows, int64_t count, bool backwards,
                const Finish& finish) const {
    Block block;
    const int64_t step = backwards ? -1 : 1;
    for (int64_t left = panels_, panel = backwards ? panels_ - 1 : 0; left--; panel += step) {
      sum(rows, count, panel, left ? step : 0, block);
      const Columns columns = columns_[panel];
      for (int64_t row = 0; row < count; ++row) {
        Values values;
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v) {
          const Sums sums =
              block.vectors[row * kPanelVectors + v] - Sums(columns.zero[v]) * rows.totals_[row];
          values[v] = multiply_add(to_floats(Ints(sums)) * columns.scale[v],
                                   splat(rows.scales_[row]), columns.bias[v]);
        }
        finish(panel, row, values);
      }
    }
  }

 private:
  // The parameters of one panel's output channels.
  struct Columns {
    Values scale, bias;
    Ints zero[kPanelVectors];
  };

  // The channels in one vector of a panel.
  struct Span {
    int64_t first;
    int count;
  };

  Span span(int64_t panel, int vector) const;
  int64_t panel_vectors() const {
    return kPanelVectors + (kPanelVectors >> is_narrow_) * int64_t(steps_.size());
  }
  void pack(int64_t panel, Sums* target) const;
  // Multiplies the rows by one panel. `step` is the offset to the next panel, which may be
  // prefetched, or 0 for the last.
  void sum(const RoundedRows& rows, int64_t count, int64_t panel, int64_t step, Block& block) const;

  const qops_tensor& weight_;
  bool gates_;
  // A single row times a large matrix is memory-bound. In that case the weights stay bytes even
  // though operands are words, and are widened as they are read.
  bool is_narrow_;
  int64_t panels_;
  std::vector<int32_t, ScratchAllocator<int32_t>> steps_;
  Columns* columns_;
  std::shared_ptr<void> packed_;  // Each panel's initial sums, followed by its strips.
};

}  // namespace qops::QOPS_ISA::products
