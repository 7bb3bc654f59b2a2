// The inner loop: a few pixels by a few vectors of channels, summed in registers.
#pragma once

#include "lookahead.h"
#include "product.h"

namespace qops::QOPS_ISA::products {

// The vectors of a panel that are multiplied at once, which the number of registers limits.
constexpr int kStripVectors = kLanes == 16 ? 4 : 2;

// A number of pixels that every shape of the loop takes with no remainder.
constexpr int kEvenPixels = 24;

// A few channels would leave lanes idle, so a vector can hold this many with kSplit lanes each.
constexpr int kSplitChannels = 4;
constexpr int kSplit = kLanes / kSplitChannels;

// The time of one step of one pixel, in vector multiply-adds. A lone vector waits for its loads.
inline double step_cost(int64_t vectors) { return std::max(1.4, double(vectors)); }

// What a step reads from a pixel's place in the band.
enum class Reading {
  kOneLane,     // One lane of operands, which every channel multiplies.
  kWordLane,    // The same with 16-bit operands on every ISA.
  kSplitLanes,  // kSplit lanes, which every channel multiplies.
  kOwnLane,     // A lane for each channel.
};

// Where one of the `vectors` of channels lies in packed weights, which go strip by strip and within
// a strip step by step.
class Column {
 public:
  Column(Sums* weights, int vectors, int64_t steps, int vector) {
    const int strip = vector / kStripVectors * kStripVectors;
    first_ = weights + strip * steps + vector - strip;
    stride_ = std::min(kStripVectors, vectors - strip);
  }
  Sums& operator[](int64_t step) const { return first_[step * stride_]; }

 private:
  Sums* first_;
  int stride_;
};

struct Microkernel {
  Reading reading;
  int vectors;
  int64_t pitch;  // Of the sums, from pixel to pixel.
  const Sums* weights;
  const int32_t* steps;
  int64_t step_count;
  Sums initial[kPanelVectors];
  int span = 0;  // With short sums, the steps that each covers.

  // Step `s` of pixel `p` reads `pixels[p] + steps[s]` bytes into the band.
  void operator()(const void* band, const int32_t* pixels, int64_t count, Sums* sums,
                  Lookahead& lookahead) const;

  // The most pixels that a block holds.
  int64_t block_pixels() const {
    return kBlockSums / (vectors > kPanelVectors / 2 ? kPanel : vectors * kLanes);
  }
};

}  // namespace qops::QOPS_ISA::products
