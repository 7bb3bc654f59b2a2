// Copying a block of elements between any two layouts.
#pragma once

#include "axes.h"
#include "prefetcher.h"
#include "scratch.h"
#include "transpose.h"

namespace qops::QOPS_ISA {

// A copy that is planned once for a block's shape and strides, and then run on many blocks. It
// reads and writes no byte outside the block.
class BlockCopy {
 public:
  static constexpr int kSource = 0, kTarget = 1;

  // Strides are in elements.
  void plan(Axes<2> block, int64_t element_size);
  void operator()(const uint8_t* source, uint8_t* target, Prefetcher* prefetcher = nullptr) const;
  // How many times one copy calls `Prefetcher::advance`.
  int64_t steps() const { return passes_[0].steps() + (planes_ ? passes_[1].steps() : 0); }
  // Whether the copy walks a few long runs in order, which the hardware prefetches by itself.
  bool is_streaming() const { return !planes_ && passes_[0].is_narrow(); }

 private:
  // One pass over the block, which either copies runs of bytes or transposes tiles.
  class Pass {
   public:
    void plan_runs(Axes<2> axes);
    bool plan_tiles(const Axes<2>& axes);
    int64_t steps() const;
    bool is_narrow() const { return !transpose_ || width_ <= 4; }
    void operator()(const uint8_t* source, uint8_t* target, Prefetcher* prefetcher = nullptr) const;

   private:
    using CopyRuns = void (*)(int64_t run, const Axes<2>& loops, const uint8_t* source,
                              uint8_t* target);

    void copy_runs(int axis, const uint8_t* source, uint8_t* target) const;

    CopyRuns copy_runs_;
    int64_t run_;
    Axes<2> loops_;

    Transpose transpose_;
    Tiles tiles_;
    int64_t width_, batch_;
    bool packs_;
    Scratch offsets_;
  };

  bool plan_through_planes(const Axes<2>& axes);

  Pass passes_[2];
  uint8_t* planes_;  // The buffer between the two passes, or null if one pass is enough.
  Scratch scratch_;
};

// Presents a block of a tensor as dense rows: in place if it has such rows, else through a buffer.
// A row of the buffer may be overrun by `kVectorBytes` elements.
class Stage {
 public:
  enum Use { kRead, kWrite };

  // A row is the first `row_rank` axes of `block`. Rows shorter than a vector are always buffered.
  // `copies` are extra loops over the tensor, at each point of which `write` stores the same block.
  void plan(Use use, const Axes<1>& block, int row_rank, int64_t element_size,
            bool always_buffered = false, const Axes<1>& copies = {});

  int64_t steps() const { return buffer_ ? copy_.steps() : 0; }

  // The offset of a row in bytes, from the pointer that `read` or `open` returns.
  int64_t row_offset(int64_t row) const { return row_offsets_[row]; }

  const uint8_t* read(const uint8_t* block, Prefetcher* prefetcher = nullptr) {
    // A broadcast operand asks for the same block again and again.
    if (buffer_ && block != held_) copy_(held_ = block, buffer_, prefetcher);
    return buffer_ ? buffer_ : block;
  }

  // Returns where to put the rows of `block`. Call `write` afterwards to store them.
  uint8_t* open(uint8_t* block) const { return buffer_ ? buffer_ : block; }
  void write(uint8_t* block, Prefetcher* prefetcher = nullptr) const {
    if (buffer_) copy_(buffer_, block, prefetcher);
  }

 private:
  BlockCopy copy_;
  uint8_t* buffer_;
  const uint8_t* held_;
  int64_t* row_offsets_;
  Scratch buffer_scratch_, offset_scratch_;
};

}  // namespace qops::QOPS_ISA
