// Turns blocks of int32 sums into the result: scale, bias, residual, activation, the fused
// pointwise ops of the "tail" (see `Instruction`), requantization and the stores.
//
// A block is processed in rows of kPanel consecutive sums, regardless of where its pixels end. A
// row may span several pixels, so densely packed sums leave no lane idle. Per-channel parameters
// come from "tables" of floats, which repeat the channels in the same pattern as the sums do.
#pragma once

#include "code_writer.h"
#include "placement.h"

namespace qops::QOPS_ISA::products {

// Each thread has its own writer, which builds a slab's tables when it first meets that slab.
class ResultWriter {
 public:
  ResultWriter(const Product& product, const Panels& panels);
  ResultWriter(const ResultWriter&) = delete;

  // Whether pixels are evenly spaced from the end of one row to the start of the next.
  bool rows_join() const { return rows_join_; }

  // Finishes `count` pixels from `start` on, which must lie in one image row unless `rows_join`. If
  // the two bytes of 16-bit codes were multiplied separately, `sums` is for the low byte and is
  // overwritten, and `high` is for the high byte.
  void operator()(int64_t slab, uint32_t* sums, Pixel start, int64_t count,
                  const uint32_t* high = nullptr);

  // Prefetches the tensor memory that `operator()` will read and write for these pixels.
  void prefetch(int64_t slab, Pixel start, int64_t count);

  // Queues the same memory in `lookahead`, for a tile of this height and width at `start`.
  void look_ahead(Pixel start, int64_t height, int64_t width, Lookahead& lookahead) const;

 private:
  static constexpr int kMostImages = kMostInstructions + 2;

  // A tensor of the result's shape that is read or written: the output, the residual, or an operand
  // of the tail. `rows` points into the tensor or into `buffer` for the current call.
  struct Image {
    const qops_tensor* tensor;
    bool is_written;
    uint8_t* buffer;
    RowPlace rows;
  };

  // The tables of one slab (see `SumRows`), and its `Placement` in each `Image`.
  struct Slab {
    Panel panel;
    float* tables;
    int64_t length, period;
    const Placement* placements;
    bool writes_codes;  // Whether `CodeWriter` handles this slab, and has rescaled its tables.
  };

  const RowPlace* add_image(const qops_tensor& tensor, bool is_written);
  void add_step(const Instruction& instruction, const RowPlace* place, int64_t table);
  void list_steps();
  const Slab& slab_at(int64_t index);
  void fill_tables(const Slab& slab) const;
  void finish(const Slab& slab, const SumRows& rows) const;

  const Product& product_;
  const Panels& panels_;
  const CodeWriter write_codes_;
  bool rows_join_;
  Image images_[kMostImages];
  int image_count_ = 0;
  RowPlace slots_[kMostSlots], residual_{};
  const RowPlace *out_rows_, *residual_rows_ = &residual_;
  RowStep* steps_;
  int64_t step_count_ = 0;
  Slab* slabs_;
  float* unused_tables_;
  Placement* unused_placements_;
  Placement::Run* unused_runs_;
};

}  // namespace qops::QOPS_ISA::products
