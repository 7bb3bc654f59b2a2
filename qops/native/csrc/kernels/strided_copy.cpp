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

// Copies `lines` lines of `length` 4-byte words, in tiles of 4×4. Each line is contiguous in the
// target, and the source is contiguous across the lines.
void transpose_words(uint8_t* target, int64_t line_stride, const uint8_t* source,
                     int64_t word_stride, int64_t lines, int64_t length) {
  using Four = uint32_t __attribute__((vector_size(16)));
  const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  for_each_span<4>(lines, [&](int64_t line) {
    for_each_span<4>(length, [&](int64_t word) {
      const uint8_t* from = source + word * word_stride + 4 * line;
      uint8_t* to = target + line * line_stride + 4 * word;
      const auto at = [&](int i) { return load<Four>(from + i * word_stride); };
      const Four a = low(at(0), at(2)), b = low(at(1), at(3));
      const Four c = high(at(0), at(2)), d = high(at(1), at(3));
      store(to, low(a, b));
      store(to + line_stride, high(a, b));
      store(to + 2 * line_stride, low(c, d));
      store(to + 3 * line_stride, high(c, d));
    });
  });
}

}  // namespace

void strided_copy(Strided target, Strided source, int64_t rows, int64_t columns, int64_t bytes) {
  if (bytes == 1 && (transpose(source, target, true, rows, columns) ||
                     transpose(target, source, false, rows, columns))) {
    return;
  }
  if (bytes == 4 && std::min(rows, columns) >= 4) {
    if (target.row_stride == 4 && source.column_stride == 4) {
      return transpose_words(target.data, target.column_stride, source.data, source.row_stride,
                             columns, rows);
    }
    if (target.column_stride == 4 && source.row_stride == 4) {
      return transpose_words(target.data, target.row_stride, source.data, source.column_stride,
                             rows, columns);
    }
  }
  copy_runs<1>(target, source, rows, columns, bytes);
}

}  // namespace qops::QOPS_ISA
