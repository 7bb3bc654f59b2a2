// Arm's matrix multiply: phones since 2022, Apple's M2 and Graviton 3. One instruction takes two
// pixels by two channels by two steps, which is twice the dot product's work.
#pragma once

#include "neon_dot.h"

#define QOPS_MATRIX_UNIT

namespace qops::QOPS_ISA::products {

class MatrixUnit : public NoMatrixUnit {
 public:
  using NoMatrixUnit::NoMatrixUnit;

  static int steps_at_once(int64_t run) { return run % 2 ? 0 : 2; }

  // `smmla` takes two channels by two steps in one vector, so interleave each pair of steps.
  static void arrange(Sums* weights, int vectors, int64_t steps) {
    for (; steps; steps -= 2, weights += 2 * vectors) {
      for (Sums* v = weights; v < weights + vectors; ++v) {
        const uint32x4x2_t zipped = vzipq_u32(uint32x4_t(v[0]), uint32x4_t(v[vectors]));
        v[0] = Sums(zipped.val[0]), v[vectors] = Sums(zipped.val[1]);
      }
    }
  }

  void multiply(const Strip& strip, int vectors, const int32_t* pixels, int count,
                uint32_t* sums) const {
    static constexpr decltype(&multiply_pixels<1>) kByVectors[] = {
        multiply_pixels<1>, multiply_pixels<2>, multiply_pixels<3>, multiply_pixels<4>};
    for (int p = 0; p < count; p += kPixels) {
      kByVectors[vectors - 1](strip, pixels + p, std::min(kPixels, count - p),
                              sums + p * strip.pitch);
    }
  }

 private:
  static constexpr int kPixels = 6;

  static QOPS_INLINE uint64x2_t smmla(uint64x2_t sums, uint8x16_t codes, Sums weights) {
    asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(weights));
    return sums;
  }

  // Always computes `kPixels` pixels. If `count` is smaller, the last pixel is repeated, and the
  // extra sums are not stored.
  template <int kVectors>
  static void multiply_pixels(const Strip& strip, const int32_t* pixels, int count,
                              uint32_t* target) {
    uint64x2_t sums[kPixels / 2][2 * kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kPixels * kVectors; ++i) sums[i % 3][i / 3] = uint64x2_t{};
    const uint8_t* places[kPixels];
#pragma GCC unroll 6
    for (int p = 0; p < kPixels; ++p) places[p] = strip.band + pixels[std::min(p, count - 1)];
    const Sums* weights = strip.weights;
    const int32_t *step = strip.steps, *const end = strip.steps_end;
    do {
      uint8x16_t codes[kPixels / 2];
#pragma GCC unroll 3
      for (int p = 0; p < kPixels; p += 2) {
        codes[p / 2] = vcombine_u8(vld1_u8(places[p] + *step), vld1_u8(places[p + 1] + *step));
      }
#pragma GCC unroll 8
      for (int v = 0; v < 2 * kVectors; ++v) {
#pragma GCC unroll 3
        for (int p = 0; p < kPixels / 2; ++p) {
          sums[p][v] = smmla(sums[p][v], codes[p], weights[v]);
        }
      }
      weights += 2 * kVectors;
    } while ((step += 2) != end);
#pragma GCC unroll 6
    for (int p = 0; p < kPixels; ++p, target += strip.pitch) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const uint64x2_t low = sums[p / 2][v], high = sums[p / 2][kVectors + v];
        const Sums own = Sums(p % 2 ? vzip2q_u64(low, high) : vzip1q_u64(low, high));
        if (p < count) store(target + v * kLanes, own + strip.initial[v]);
      }
    }
  }
};

}  // namespace qops::QOPS_ISA::products
