#include "stage.h"

#include "strided_copy.h"

namespace qops::QOPS_ISA::products {
namespace {

// Encodes `count` contiguous 8-bit codes. The last store is a whole vector, even past the end.
QOPS_INLINE void encode_run(Encoding encode, const uint8_t* source, int64_t count,
                            Operand* target) {
  int64_t i = 0;
  for (; i + kVectorDepth <= count; i += kVectorDepth) {
    __builtin_prefetch(source + i + kPrefetchBytes, 0, 2);
    store(target + i, encode(load_operands(source + i)));
  }
  if (i < count) store(target + i, encode(to_operands(load_first(source + i, count - i))));
}

// `encode_run` for 16-bit codes, of which `encode` picks one byte or both.
QOPS_INLINE void encode_wide_run(Encoding encode, const uint8_t* source, int64_t count,
                                 Operand* target) {
  constexpr int kWords = 2 * kLanes;
  using Picked = Operand __attribute__((vector_size(kWords * sizeof(Operand))));
  const auto put = [&](int64_t i, Words codes) __attribute__((always_inline)) {
    store(target + i, encode(__builtin_convertvector(codes >> encode.shift & encode.mask, Picked)));
  };
  int64_t i = 0;
  for (; i + kWords <= count; i += kWords) put(i, load<Words>(source + 2 * i));
  if (i < count) put(i, Words(load_first(source + 2 * i, 2 * (count - i))));
}

// `stage_pixels` for 16-bit codes.
void stage_wide_pixels(Encoding encode, const uint8_t* source, int64_t stride,
                       int64_t channel_stride, int64_t count, Channels channels, Operand* target) {
  const bool adjacent = channel_stride == 1 || channels.count == 1;
  if (adjacent && stride == channels.count && channels.pitch == channels.count)
    return encode_wide_run(encode, source, count * stride, target);
  for (int64_t i = 0; i < count; ++i, source += 2 * stride, target += channels.pitch) {
    if (adjacent) encode_wide_run(encode, source, channels.count, target);
    for (int64_t c = 0; !adjacent && c < channels.count; ++c) {
      const auto code = load<uint16_t>(source + 2 * c * channel_stride);
      target[c] = encode(Operand(code >> encode.shift & encode.mask));
    }
  }
}

// Fills with whole vectors, so the last may reach past the end.
QOPS_INLINE void fill(Operand* target, int64_t count, Operand value) {
  for (int64_t i = 0; i < count; i += kVectorDepth) store(target + i, Operands{} + value);
}

// Shrinks `tile` as far as it can go without adding a tile, which evens out the tiles' sizes.
int64_t even_tile(int64_t outputs, int64_t tile) {
  return ceil_div(outputs, ceil_div(outputs, std::max<int64_t>(tile, 1)));
}

// Evenly spaced input positions, which the band holds side by side from `place` on.
struct Segment {
  int64_t place, first, step, count;
};

template <typename Visit>
QOPS_INLINE void each_segment(const Axis& axis, int64_t output, int64_t count, Visit visit) {
  const int64_t first = output * axis.stride - axis.padding;
  const bool by_tap = axis.by_tap();
  for (int64_t tap = 0; tap < (by_tap ? axis.taps : 1); ++tap) {
    visit(Segment{tap * axis.tile, first + tap * axis.dilation, by_tap ? axis.stride : 1,
                  by_tap ? count : axis.span(count)});
  }
}

// How many of a segment's positions lie before `limit`.
int64_t count_before(const Segment& segment, int64_t limit) {
  const int64_t distance = std::max<int64_t>(limit - segment.first, 0);
  return std::min(segment.step == 1 ? distance : ceil_div(distance, segment.step), segment.count);
}

}  // namespace

Tiling::Tiling(const qops_window& window, int64_t height, int64_t width, bool adjacent_taps,
               TileSize size) {
  const auto axis = [&](int i, int64_t outputs, bool adjacent) {
    return Axis{window.size[i], window.stride[i], window.dilation[i], window.padding[i], outputs, 1,
                adjacent};
  };
  rows = axis(0, height, false);
  columns = axis(1, width, adjacent_taps && window.size[1] > 1);
  const int64_t least_rows = std::min(height, size.least_rows);
  for (int64_t pixels = size.pixels;; pixels = rows.tile * columns.tile * 3 / 4) {
    columns.tile = even_tile(columns.outputs, pixels / least_rows);
    rows.tile = even_tile(rows.outputs, pixels / columns.tile);
    if (rows.extent() <= size.band_pixels / columns.extent() || rows.tile * columns.tile == 1)
      break;
  }
}

Tile Tiling::operator[](int64_t index) const {
  const int64_t across = columns.tiles(), down = rows.tiles();
  const Pixel start{index / across / down, index / across % down * rows.tile,
                    index % across * columns.tile};
  return {start, std::min(rows.tile, rows.outputs - start.y),
          std::min(columns.tile, columns.outputs - start.x)};
}

void Tiling::look_ahead(const qops_tensor& x, int64_t index, Lookahead& lookahead) const {
  if (rows.by_tap() || columns.by_tap()) return;
  const Tile tile = (*this)[index];
  const int64_t top = tile.start.y * rows.stride - rows.padding;
  const int64_t left = tile.start.x * columns.stride - columns.padding;
  lookahead.add(x, tile.start.image, top, top + rows.span(tile.height), left,
                left + columns.span(tile.width));
}

void stage_pixels(const qops_tensor& x, Encoding encode, Pixel start, int64_t step, int64_t count,
                  Channels channels, Operand* target) {
  uint8_t* source = address(x, start.image, channels.first, start.y, start.x);
  const int64_t stride = x.strides[3] * step, pitch = channels.pitch;
  const bool adjacent = x.strides[1] == 1 || channels.count == 1;
  if (is_wide(x)) {
    stage_wide_pixels(encode, source, stride, x.strides[1], count, channels, target);
  } else if (adjacent && stride == channels.count && pitch == channels.count) {
    encode_run(encode, source, count * pitch, target);
  } else if (adjacent && channels.count == kPanel) {
    for (int64_t i = 0; i < count; ++i, source += stride, target += pitch) {
      for (int c = 0; c < kPanel; c += kVectorDepth)
        store(target + c, encode(load_operands(source + c)));
    }
  } else if (adjacent && channels.count >= 4) {
    for (int64_t i = 0; i < count; ++i) {
      encode_run(encode, source + i * stride, channels.count, target + i * pitch);
    }
  } else {
    // Gather the raw bytes at the end of the target, then encode them in place from the front. Even
    // when they widen to words, the writes never overtake the reads.
    const int64_t size = count * pitch;
    uint8_t* bytes = reinterpret_cast<uint8_t*>(target + size) - size;
    strided_copy({bytes, pitch, 1}, {source, stride, x.strides[1]}, count, channels.count, 1);
    encode_run(encode, bytes, size, target);
  }
}

void stage_tile(const qops_tensor& x, Encoding encode, const Tiling& tiling, const Tile& tile,
                Channels channels, Operand* band) {
  const int64_t pitch = channels.pitch, row_size = tiling.columns.extent() * pitch;
  // Everything is written in rising order, so what a vector writes past its end does no harm.
  const auto stage_row = [&](int64_t y, Operand* row) {
    if (y < 0 || y >= x.sizes[2]) return fill(row, row_size, encode.padding());
    each_segment(tiling.columns, tile.start.x, tile.width, [&](Segment segment) {
      Operand* target = row + segment.place * pitch;
      const int64_t begin = count_before(segment, 0), end = count_before(segment, x.sizes[3]);
      fill(target, begin * pitch, encode.padding());
      if (begin < end) {
        const Pixel start{tile.start.image, y, segment.first + begin * segment.step};
        stage_pixels(x, encode, start, segment.step, end - begin, channels, target + begin * pitch);
      }
      fill(target + end * pitch, (segment.count - end) * pitch, encode.padding());
    });
  };
  each_segment(tiling.rows, tile.start.y, tile.height, [&](Segment segment) {
    for (int64_t i = 0; i < segment.count; ++i) {
      stage_row(segment.first + i * segment.step, band + (segment.place + i) * row_size);
    }
  });
}

}  // namespace qops::QOPS_ISA::products
