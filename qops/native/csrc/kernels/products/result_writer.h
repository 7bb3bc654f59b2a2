// From blocks of int32 sums to the result: scale, bias, the epilogue, and the store.
#pragma once

#include "product.h"

namespace qops::QOPS_ISA::products {

// Each thread has its own, which builds the tables of just the panels that it is given.
class ResultWriter {
 public:
  ResultWriter(const Product& product, const Panels& panels);

  // Whether pixels are evenly spaced from the end of one row to the start of the next.
  bool rows_join() const { return rows_join_; }

  // Finishes `count` pixels from `start` on, which stay in one row unless rows join.
  void operator()(int64_t panel, const uint32_t* sums, Pixel start, int64_t count) const;

  // Starts to fetch what that call will read and write.
  void prefetch(int64_t panel, Pixel start, int64_t count) const;

 private:
  // Slots that are neighbours in a tensor, and the first one's distance from its pixel in bytes.
  struct Run {
    int64_t offset, length;
  };

  // A narrow panel's lanes repeat, once for each of the `fold` pixels that are finished together.
  struct Columns {
    Floats scale[kPanelVectors], bias[kPanelVectors], slope[kPanelVectors];
    Floats residual_scale[kPanelVectors];
    Panel panel;
    int fold;
    Run out[kPanel], residual[kPanel];
    bool in_steps;  // Whether the scales and the bias are divided by the result's scale.
  };

  // Rows of up to kPanel lanes. Strides are in bytes, but for the sums'.
  struct Rows {
    const uint32_t* sums;
    const uint8_t* residual;
    uint8_t* out;
    int64_t sums_stride, residual_stride, out_stride;
    int64_t count;
    int lanes;
  };

  const Columns& columns_of(int64_t panel) const;
  void prepare(Columns& columns) const;
  bool divide_into_steps(Columns& columns) const;
  Run run_at(const qops_tensor& t, int64_t slot) const;
  void list_runs(const qops_tensor& t, Panel panel, Run* runs) const;
  uint8_t* pixel_address(const qops_tensor& t, Pixel pixel) const;
  int64_t pixel_stride(const qops_tensor& t) const;
  bool is_direct(const qops_tensor& t, const Columns& columns, Run run) const;
  template <bool kScatter>
  void move(const qops_tensor& t, Panel panel, const Run* run, Pixel start, int64_t count,
            uint8_t* buffer) const;

  void finish_rows(const Columns& columns, const Rows& rows) const;
  template <int kVectors>
  void finish_values(const Columns& columns, Rows rows) const;
  template <qops_activation kActivation, bool kResidual = false>
  void finish_steps(const Columns& columns, Rows rows) const;

  const Product& product_;
  const Panels& panels_;
  Columns** columns_;
  mutable Columns* unused_;
  bool rows_join_;
  float x_scale_, inverse_scale_;
  int32_t out_zero_, low_, high_;  // Of unsigned codes.
};

}  // namespace qops::QOPS_ISA::products
