// The GEMM microkernel: a few pixels by a few vectors of output channels, accumulated in registers.
//
// One "step" of its inner loop multiplies a lane of each pixel's operands by a vector of weights
// for each vector of channels.
#pragma once

#include "lookahead.h"
#include "product.h"

namespace qops::QOPS_ISA::products {

// A "strip" is the vectors of a panel that are multiplied at once. The register count limits it.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kStripVectors = 4;
#else
constexpr int kStripVectors = 2;
#endif

// Winograd's method needs 16-bit multiplies, which on Arm take eight times as long as the dot
// product of signed bytes.
constexpr bool kHasWinograd = !kSignedCodes;

// A multiple of the pixel count of every full-size microkernel (6 and 8).
constexpr int kEvenPixels = 24;

// A layer with few output channels would leave lanes idle. It can instead put kSplitChannels
// channels in a vector, and split each one's dot product over kSplit lanes that are added up last.
constexpr int kSplitChannels = 4;
constexpr int kSplit = kLanes / kSplitChannels;

// The time of one step of one pixel, in vector multiply-adds. With a single vector of channels, the
// loads set the pace.
inline double step_cost(int64_t vectors) { return std::max(1.4, double(vectors)); }

// What a step reads from a pixel's place in the band.
enum class Reading {
  kOneLane,     // One lane of operands, broadcast to every channel.
  kWordLane,    // The same, with 16-bit operands on every ISA, for Winograd's method.
  kSplitLanes,  // kSplit lanes, broadcast to every channel.
  kOwnLane,     // A separate lane for each channel, for depthwise convolution.
};

// The packed weights of one of a panel's `vectors` vectors of channels, indexed by step. A panel is
// stored strip by strip, and each strip step by step.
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

// Hides a pointer's origin from the optimizer, which would otherwise recompute it at every use.
template <typename T>
QOPS_INLINE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// One panel of packed weights, with all else that is needed to multiply pixels by it.
struct Microkernel {
  Reading reading;
  int vectors;
  int64_t pitch;  // The distance between the sums of consecutive pixels.
  const Sums* weights;
  const int32_t* steps;
  int64_t step_count;
  Sums initial[kPanelVectors];

  // The matrix unit, if it does the multiplying, and the distance in the band between neighbouring
  // pixels, which only the matrix unit needs.
  const MatrixUnit* unit = nullptr;
  int64_t pixel_stride = 0;

  int span = 0;                           // With short sums, the steps in one 16-bit sum.
  const uint32_t* corrections = nullptr;  // With centred short sums, a term to add for each pixel.

  // Computes the sums of `count` pixels. Step `s` of pixel `p` reads its operands `pixels[p] +
  // steps[s]` bytes into the band.
  void operator()(const void* band, const int32_t* pixels, int64_t count, uint32_t* sums,
                  Lookahead& lookahead) const;

  // The most pixels that a block holds.
  int64_t block_pixels() const {
    if (pitch > kPanel) return kSlabSums / pitch / kEvenPixels * kEvenPixels;
    return kBlockSums / (vectors > kPanelVectors / 2 ? kPanel : vectors * kLanes);
  }

  // Calls `body(strip, vector_count, first_sum)` for each strip of the panel.
  template <typename Body>
  QOPS_INLINE void each_strip(const void* band, int64_t sums_pitch, uint32_t* sums,
                              Lookahead& lookahead, const Body& body) const {
    const int last = (vectors - 1) / kStripVectors * kStripVectors;
    for (int i = 0; i < vectors; i += kStripVectors) {
      // If the pitch is not whole vectors, the last vector spills into the next pixel's sums. The
      // strips then go backwards, so that the right sums overwrite the spill.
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
