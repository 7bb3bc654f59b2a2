#include "winograd_codes.h"

#include <cmath>

namespace qops::QOPS_ISA::products::winograd {
namespace {

// Applies the input transform to one 6×6 patch, for all input channels. The two passes stay loops,
// since unrolled they would need more registers than there are.
void transform_patch(const Operand* patch, int64_t row_size, int64_t inputs, uint16_t zero,
                     Sums* target, int64_t point_stride) {
  for (int64_t first = 0; first < inputs; first += kWords, ++target) {
    Words columns[kInputs][kInputs];
    const Operand* pixels = patch + first;
#pragma GCC unroll 1
    for (int i = 0; i < kInputs; ++i, pixels += row_size) {
      const auto at = [&](int j) { return load_words(pixels + j * inputs); };
      const auto row = transform_codes({at(0), at(1), at(2), at(3), at(4), at(5)});
#pragma GCC unroll 6
      for (int j = 0; j < kInputs; ++j) columns[j][i] = row[j];
    }
    Sums* point = target;
#pragma GCC unroll 1
    for (int j = 0; j < kInputs; ++j, point += kInputs * point_stride) {
      const auto at = [&](int i) { return columns[j][i]; };
      const auto column = transform_codes({at(0), at(1), at(2), at(3), at(4), at(5)});
#pragma GCC unroll 6
      for (int i = 0; i < kInputs; ++i) point[i * point_stride] = Sums(column[i]);
    }
    // Byte operands still include their zero point. The transform of a constant patch is 36 times
    // that constant at point (1, 1) and zero elsewhere, so only that point needs correcting.
    Sums& constant = target[(kInputs + 1) * point_stride];
    if (kByteOperands) constant = Sums(Words(constant) - uint16_t(36 * zero));
  }
}

QOPS_INLINE bool has_any(Words v) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(Register(v), Register(v));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(Register(v), Register(v));
#else
  return Register(v)[0] | Register(v)[1];
#endif
}

}  // namespace

Codes::Codes(const Product& product, const Tiling& tiling, float weight_norm)
    : product_(product),
      tiling_(tiling),
      inputs_(product.weight.sizes[1]),
      weight_norm_(weight_norm),
      band_(scratch<Operand>(tiling.band_size(inputs_))) {
  for (int byte = 0; byte < product.bytes(); ++byte) {
    points_[byte] = Points(tiling.rows.tile * tiling.columns.tile, ceil_div(inputs_, kWords));
  }
}

void Codes::transform(const Tile& tile) {
  const int64_t row_size = tiling_.columns.extent() * inputs_;
  bytes_ = product_.bytes();
  for (int byte = 0; byte < bytes_; ++byte) {
    const Encoding encode = product_.encoding(byte);
    stage_tile(product_.x, encode, tiling_, tile, {0, inputs_, inputs_}, band_);
    const Points& points = points_[byte];
    for (int64_t y = 0; y < tile.height; ++y) {
      for (int64_t x = 0; x < tile.width; ++x) {
        transform_patch(band_ + kOutputs * (y * row_size + x * inputs_), row_size, inputs_,
                        encode.padding(), points.at(0, y * tile.width + x), points.point_stride);
      }
    }
  }
  if (bytes_ == 1) return;
  std::fill_n(carrying_, kPoints, 0);
  if (sums_fit(tile)) join_bytes(tile.height * tile.width), bytes_ = 1;
}

// Whether every sum of the tile's whole 16-bit codes is below kMostSum. By Cauchy-Schwarz, no sum
// exceeds the norm of its filter times that of its window. The window's norm is bounded from the
// high bytes, which were staged last and are still in the band.
bool Codes::sums_fit(const Tile& tile) const {
  const int64_t row_size = tiling_.columns.extent() * inputs_;
  const int64_t height = tiling_.rows.span(tile.height), width = tiling_.columns.span(tile.width);
  const uint16_t zero = product_.encoding(1).padding();
  int64_t sum_of_squares = 0;
  for (int64_t first = 0; first < inputs_; first += kWords) {
    Magnitudes found;
    for (int64_t y = 0; y < height; ++y) {
      const Operand* pixel = band_ + y * row_size + first;
#pragma GCC unroll 2
      for (int64_t x = 0; x < width; ++x, pixel += inputs_) {
        found.add(kByteOperands ? load_words(pixel) - zero : load_words(pixel));
      }
    }
    for (int c = 0; c < std::min<int64_t>(kWords, inputs_ - first); ++c) {
      sum_of_squares += (found[c] + 1) * (found[c] + 1);
    }
  }
  const float window_norm = 3 * 256 * std::sqrt(float(sum_of_squares));
  return window_norm * weight_norm_ < 0.999f * float(kMostSum);
}

// Replaces the low bytes' points with 256 × high + low, wrapped to 16 bits, and the high bytes'
// points with the carries.
void Codes::join_bytes(int64_t squares) {
  using Signed = int16_t __attribute__((vector_size(kVectorBytes)));
  const int64_t last = points_[0].square_stride - 1;
  Words inside;  // The last vector reaches past the last channel.
  for (int c = 0; c < kWords; ++c) inside[c] = last * kWords + c < inputs_ ? 0xffff : 0;
  for (int point = 0; point < kPoints; ++point) {
    Sums *lows = points_[0].at(point), *highs = points_[1].at(point);
    const auto join = [&]() __attribute__((always_inline)) {
      const Words low = Words(*lows), high = Words(*highs);
      const Words carry = Words(Signed(high + Words(Signed(low) >> 8) + 128) >> 8);
      *lows++ = Sums((high << 8) + low), *highs++ = Sums(carry);
      return carry;
    };
    uint32_t carrying = 0;
    for (int64_t square = 0; square < squares; ++square) {
      Words carries{};
      for (int64_t v = 0; v < last; ++v) carries |= join();
      carrying |= uint32_t{has_any(carries | (join() & inside))} << square;
    }
    carrying_[point] = carrying;
  }
}

}  // namespace qops::QOPS_ISA::products::winograd
