// Weight packing: rearranges the weights into the order in which the microkernel reads them.
#pragma once

#include <memory>

#include "microkernel.h"

namespace qops::QOPS_ISA::products {

// How the microkernel's steps cover a filter. The filter divides into "runs" of operands that are
// contiguous in the band: the input channels of one tap, or of a whole row of taps. Each run is
// padded with zero weights to whole steps.
class Steps {
 public:
  Steps(const Product& product, Reading reading);

  // Picks the faster of kOneLane and kSplitLanes. Depthwise products do not use this.
  static Steps cheapest(const Context& context, const Product& product);

  // The time that a pixel of `channels` channels takes, in vector multiply-adds.
  double cost(int64_t channels) const;

  Reading reading() const { return reading_; }
  bool joins_taps() const { return joins_taps_; }  // Whether a run is a whole row of the window.
  int64_t depth() const { return depth_; }         // A channel's operands in one step.
  int64_t per_run() const { return per_run_; }
  int64_t count() const { return count_; }
  int matrix_steps() const { return matrix_steps_; }  // 0 unless the matrix unit takes them.

  int vector_channels() const { return reading_ == Reading::kSplitLanes ? kSplitChannels : kLanes; }
  int vectors(Panel panel) const { return int(ceil_div(panel.width, vector_channels())); }

 private:
  Reading reading_;
  bool joins_taps_;
  int64_t depth_, per_run_, count_;
  int matrix_steps_ = 0;
};

// The packed weights of a product. Each panel starts with kPanelVectors vectors that hold the sum
// of each lane's weights, which corrects byte operands for their zero point. Its strips follow.
class PackedWeights {
 public:
  // Finds the packed weights in the product's cache, or packs them into it. If they cannot be
  // cached, or packing costs no more than validating a cached copy, each `Reader` packs on demand.
  PackedWeights(const Context& context, const Product& product, const Panels& panels,
                const Steps& steps, const ShortPlan& plan = {});

  // Whether all of the panels fit the L2 cache with ease.
  bool stay_close() const { return panels_.count() * panel_bytes() <= (128 << 10); }

  // Queues for prefetching what `Reader::microkernel` will read for this panel.
  void look_ahead(int64_t image, int64_t index, Lookahead& lookahead) const;

  // One thread's access to the panels. Uncached ones are packed on demand in its scratch memory.
  class Reader {
   public:
    explicit Reader(const PackedWeights& weights);

    // The microkernel for panel `index` and byte `byte` of the input codes. It stays valid until a
    // panel of another slab is asked for.
    Microkernel microkernel(int64_t image, int64_t index, const int32_t* step_offsets, int byte);

   private:
    const Sums* panel(int64_t image, int64_t index);

    static constexpr int kMostKept = 32;
    const PackedWeights& weights_;
    Sums* kept_ = nullptr;
    uint32_t zeros_[2];  // For each byte of the codes, the operand for the real value 0.
    int64_t capacity_ = 0, held_[kMostKept];
  };

 private:
  int64_t panel_bytes() const { return panel_vectors_ * kVectorBytes; }
  void pack(int64_t image, int64_t index, Sums* target) const;

  const Product& product_;
  const Panels& panels_;
  const Steps& steps_;
  ShortPlan plan_;
  int64_t panel_vectors_;
  std::shared_ptr<void> cached_;
};

}  // namespace qops::QOPS_ISA::products
