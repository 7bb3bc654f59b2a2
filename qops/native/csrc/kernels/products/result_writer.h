// From blocks of int32 sums to the result: scale, bias, the epilogue, the tail, and the stores.
//
// A block is finished in rows of kPanel sums. Unless its slab is that wide, a row spans several
// pixels, so no lane is idle whatever the number of channels.
#pragma once

#include "code_writer.h"
#include "placement.h"

namespace qops::QOPS_ISA::products {

// Each thread has its own, which builds the tables of just the slabs that it is given.
class ResultWriter {
 public:
  ResultWriter(const Product& product, const Panels& panels);
  ResultWriter(const ResultWriter&) = delete;

  // Whether pixels are evenly spaced from the end of one row to the start of the next.
  bool rows_join() const { return rows_join_; }

  // Finishes `count` pixels from `start` on, which stay in one row unless rows join. Where the two
  // bytes of 16-bit codes were multiplied apart, `high` has the high one's sums and `sums` changes.
  void operator()(int64_t slab, uint32_t* sums, Pixel start, int64_t count,
                  const uint32_t* high = nullptr);

  // Starts to fetch what that call will read and write.
  void prefetch(int64_t slab, Pixel start, int64_t count);

  // Adds the same for the pixels from `start` on, of a tile of this height and width.
  void look_ahead(Pixel start, int64_t height, int64_t width, Lookahead& lookahead) const;

 private:
  static constexpr int kMostImages = kMostInstructions + 2;

  // A tensor that is read or written with the pixels. `rows` says where, during one call.
  struct Image {
    const qops_tensor* tensor;
    bool is_written;
    uint8_t* buffer;
    RowPlace rows;
  };

  // The tables of one slab, and its place in each image.
  struct Slab {
    Panel panel;
    float* tables;
    int64_t length, period;
    const Placement* placements;
    bool writes_codes;  // Whether `CodeWriter` has taken the tables.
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
