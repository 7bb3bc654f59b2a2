#include "strided_copy.h"

#include <utility>

#include "bytes.h"
#include "transpose.h"

namespace qops::QOPS_ISA {
namespace {

template <typename Copy>
void each_run(Strided target, Strided source, int64_t rows, int64_t columns, Copy copy) {
  for (int64_t column = 0; column < columns; ++column) {
    uint8_t* to = target.data + column * target.column_stride;
    const uint8_t* from = source.data + column * source.column_stride;
#pragma GCC unroll 2
    for (int64_t row = 0; row < rows; ++row) {
      copy(to + row * target.row_stride, from + row * source.row_stride);
    }
  }
}

// Copies each run with the largest power-of-two move that fits, or with two such moves that
// overlap. Runs of two vectors or more go to memcpy.
template <int kMove>
void copy_runs(Strided target, Strided source, int64_t rows, int64_t columns, int64_t bytes) {
  const auto each = [&](auto copy) { each_run(target, source, rows, columns, copy); };
  if constexpr (kMove > kVectorBytes) {
    each([=](uint8_t* to, const uint8_t* from) { std::memcpy(to, from, bytes); });
  } else if (bytes >= 2 * kMove) {
    copy_runs<2 * kMove>(target, source, rows, columns, bytes);
  } else if (bytes == kMove) {
    each([](uint8_t* to, const uint8_t* from) { std::memcpy(to, from, kMove); });
  } else {
    each([last = bytes - kMove](uint8_t* to, const uint8_t* from) {
      std::memcpy(to, from, kMove);
      std::memcpy(to + last, from + last, kMove);
    });
  }
}

// Transposes a matrix of bytes from `planar` (column-major) to `packed` (row-major) if `packs`, or
// else the other way. Returns false, having done nothing, if the layouts do not suit transpose.h.
bool transpose(Strided planar, Strided packed, bool packs, int64_t rows, int64_t columns) {
  const int width = int(std::min<int64_t>(columns, kPartBytes));
  if (planar.row_stride != 1 || packed.column_stride != 1 || rows < kPartBytes || width < 2 ||
      (width < kPartBytes && packed.row_stride != width)) {
    return false;
  }
  const Transpose transpose_tiles = transpose_for(width, packs);
  constexpr int kBatch = 16;
  int64_t planes[kPartBytes], planar_offsets[kBatch], packed_offsets[kBatch];
  for (int k = 0; k < width; ++k) planes[k] = k * planar.column_stride;
  int count = 0;
  const auto flush = [&] {
    for (; count % kParts; ++count) {
      planar_offsets[count] = planar_offsets[0], packed_offsets[count] = packed_offsets[0];
    }
    transpose_tiles(
        {std::exchange(count, 0), planar_offsets, packed_offsets, planes, packed.row_stride},
        packs ? planar.data : packed.data, packs ? packed.data : planar.data);
  };
  for_each_span<kPartBytes>(columns, [&](int64_t column) {
    for_each_span<kPartBytes>(rows, [&](int64_t row) {
      planar_offsets[count] = row + column * planar.column_stride;
      packed_offsets[count] = row * packed.row_stride + column;
      if (++count == kBatch) flush();
    });
  });
  flush();
  return true;
}

}  // namespace

void strided_copy(Strided target, Strided source, int64_t rows, int64_t columns, int64_t bytes) {
  if (bytes == 1 && (transpose(source, target, true, rows, columns) ||
                     transpose(target, source, false, rows, columns))) {
    return;
  }
  copy_runs<1>(target, source, rows, columns, bytes);
}

}  // namespace qops::QOPS_ISA
