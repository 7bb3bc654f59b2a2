// AMX (Xeons since Sapphire Rapids). One instruction multiplies 16 pixels by 16 channels over up to
// 16 steps of the reduction. Its tile registers read the input and the packed weights in the same
// layout as VNNI. See common.h for the interface.
#pragma once

#include "vnni.h"

#define QOPS_MATRIX_UNIT

namespace qops::QOPS_ISA::products {

class MatrixUnit : public NoMatrixUnit {
  static constexpr int kRows = 16;

 public:
  static constexpr int kPixelsOverread = kRows - 1;

  // Returns the largest divisor of `run` from 4 to 16, or 0. An AMX instruction takes as long as
  // two steps of VNNI however few steps it covers, so fewer than four are not worth it.
  static int steps_at_once(int64_t run) {
    for (int steps = kRows; steps >= 4; --steps) {
      if (run % steps == 0) return steps;
    }
    return 0;
  }

  // Tile registers 0 to 3 hold sums, 4 holds input codes, and 6 and 7 hold weights. Other libraries
  // on this thread configure the tiles too, so their shapes are set anew for each layer.
  explicit MatrixUnit(int steps) : NoMatrixUnit(steps), steps_(steps) {
    if (!steps) return;
    struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 0, 0, 64, 64};
      uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows};
    } shapes;
    shapes.row_bytes[4] = uint16_t(4 * steps), shapes.rows[6] = shapes.rows[7] = uint8_t(steps);
    asm volatile("ldtilecfg (%0)" : : "r"(&shapes) : "memory");
  }
  ~MatrixUnit() {
    if (steps_) asm volatile("tilerelease");
  }
  MatrixUnit(const MatrixUnit&) = delete;

  void multiply(const Strip& strip, int vectors, const int32_t* pixels, int count,
                uint32_t* sums) const {
    for (int p = 0, rows; p < count; p += rows) {
      // A tile load has one stride, so take only pixels that are evenly spaced.
      for (rows = 1; rows < std::min(kRows, count - p); ++rows) {
        if (pixels[p + rows] != pixels[p] + rows * strip.pixel_stride) break;
      }
      multiply_rows(strip, vectors, strip.band + pixels[p]);
      const bool is_direct = rows == kRows && strip.pitch >= vectors * kLanes;
      Sums buffer[kRows][4];
      uint32_t* target = sums + p * strip.pitch;
      uint32_t* const first = is_direct ? target : reinterpret_cast<uint32_t*>(buffer);
      const int64_t stride = is_direct ? 4 * strip.pitch : int64_t{sizeof buffer[0]};
      each_vector(vectors, [&](auto v) { store_tile<v.value>(first + v * kLanes, stride); });
      for (int row = 0; !is_direct && row < rows; ++row, target += strip.pitch) {
        for (int v = 0; v < vectors; ++v) store(target + v * kLanes, buffer[row][v]);
      }
    }
  }

 private:
  // A tile's number is part of the instruction, so `body` gets it as a type.
  template <int kVector = 0, typename Body>
  static QOPS_INLINE void each_vector(int vectors, const Body& body) {
    body(std::integral_constant<int, kVector>{});
    if constexpr (kVector < 3) {
      if (kVector + 1 < vectors) each_vector<kVector + 1>(vectors, body);
    }
  }

  template <int kTile>
  static QOPS_INLINE void load_tile(const void* first, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(first), "r"(stride), "n"(kTile) : "memory");
  }

  template <int kTile>
  static QOPS_INLINE void store_tile(void* first, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(first), "r"(stride), "n"(kTile) : "memory");
  }

  void multiply_rows(const Strip& strip, int vectors, const uint8_t* first) const {
    each_vector(vectors, [&](auto v) { load_tile<v.value>(strip.initial + v, 0); });
    const Sums* weights = strip.weights;
    const int64_t steps = steps_;
    for (const int32_t* step = strip.steps; step != strip.steps_end; step += steps) {
      if (const uint8_t* ahead = strip.data.take(4 * kLineBytes)) {
        for (int line = 0; line < 4; ++line) __builtin_prefetch(ahead + line * kLineBytes, 0, 2);
      }
      load_tile<4>(first + *step, strip.pixel_stride);
      each_vector(vectors, [&](auto v) {
        load_tile<6 + v.value % 2>(weights + v, vectors * kVectorBytes);
        asm volatile("tdpbusd %%tmm%c0, %%tmm4, %%tmm%c1" : : "n"(6 + v.value % 2), "n"(v.value));
      });
      weights += steps * vectors;
    }
  }

  int steps_;
};

}  // namespace qops::QOPS_ISA::products
