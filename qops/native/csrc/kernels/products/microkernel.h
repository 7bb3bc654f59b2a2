// The inner loop: a few pixels by a few vectors of channels, summed in registers.
#pragma once

#include "lookahead.h"
#include "product.h"

namespace qops::QOPS_ISA::products {

// The vectors of a panel that are multiplied at once, which the number of registers limits.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kStripVectors = 4;
#else
constexpr int kStripVectors = 2;
#endif

// Winograd's method multiplies words, which take Arm eight times as long as its signed bytes.
constexpr bool kHasWinograd = !kSignedCodes;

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

// Keeps the compiler from working a pointer out again at every use.
template <typename T>
QOPS_INLINE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

struct Microkernel {
  Reading reading;
  int vectors;
  int64_t pitch;  // Of the sums, from pixel to pixel.
  const Sums* weights;
  const int32_t* steps;
  int64_t step_count;
  Sums initial[kPanelVectors];

  const MatrixUnit* unit = nullptr;  // If it takes the product, and then the band's `pixel_stride`.
  int64_t pixel_stride = 0;

  int span = 0;                           // With short sums, the steps that each covers.
  const uint32_t* corrections = nullptr;  // With centred ones, a first term for each pixel.

  // Step `s` of pixel `p` reads `pixels[p] + steps[s]` bytes into the band.
  void operator()(const void* band, const int32_t* pixels, int64_t count, uint32_t* sums,
                  Lookahead& lookahead) const;

  // The most pixels that a block holds.
  int64_t block_pixels() const {
    if (pitch > kPanel) return kSlabSums / pitch / kEvenPixels * kEvenPixels;
    return kBlockSums / (vectors > kPanelVectors / 2 ? kPanel : vectors * kLanes);
  }

  // Calls `body(strip, its vectors, its first sum)`.
  template <typename Body>
  QOPS_INLINE void each_strip(const void* band, int64_t sums_pitch, uint32_t* sums,
                              Lookahead& lookahead, const Body& body) const {
    const int last = (vectors - 1) / kStripVectors * kStripVectors;
    for (int i = 0; i < vectors; i += kStripVectors) {
      // A last vector that reaches into the next pixel has to come first.
      const int first = sums_pitch % kLanes ? last - i : i;
      const int64_t own_lanes = reading == Reading::kOwnLane ? first * kVectorBytes : 0;
      const Strip strip{static_cast<const uint8_t*>(band) + own_lanes,
                        steps,
                        steps + step_count,
                        weights + first * step_count,
                        initial + first,
                        sums_pitch,
                        pixel_stride,
                        lookahead};
      body(strip, std::min(kStripVectors, vectors - first), sums + first * kLanes);
    }
  }
};

}  // namespace qops::QOPS_ISA::products
