// Staging: copies the input that a tile of the result reads, halo and padding included, into a
// dense channels-last buffer of operands, the "band". The microkernel reads its windows straight
// from the band, so no im2col matrix is built.
#pragma once

#include "lookahead.h"
#include "product.h"

namespace qops::QOPS_ISA::products {

// The layout of a band along the height or the width. The band holds either the whole span that the
// tile's windows cover or, if stride or dilation leave gaps that make this larger, a separate
// segment for each tap (`by_tap`).
struct Axis {
  int64_t taps, stride, dilation, padding;
  int64_t outputs;  // The size of the whole result along this axis.
  int64_t tile;
  bool adjacent_taps;  // Whether a window's taps must be neighbours in the band.

  int64_t tiles() const { return ceil_div(outputs, tile); }
  int64_t span(int64_t count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
  bool by_tap() const { return !adjacent_taps && taps * tile < span(tile); }
  int64_t extent() const { return by_tap() ? taps * tile : span(tile); }
  int64_t output_step() const { return by_tap() ? 1 : stride; }
  int64_t tap_step() const { return by_tap() ? tile : dilation; }
};

struct Tile {
  Pixel start;
  int64_t height, width;
};

// What a kernel asks of the size of its tiles.
struct TileSize {
  int64_t pixels;       // The output pixels to aim for.
  int64_t least_rows;   // The height to aim for at least, since flat tiles are mostly halo.
  int64_t band_pixels;  // The most pixels in a band. Tiles shrink to fit it.
};

// Divides a result into tiles, which are numbered row by row and then image by image.
struct Tiling {
  Axis rows, columns;

  // `height` and `width` are the result's. `adjacent_taps` applies only along the width.
  Tiling(const qops_window& window, int64_t height, int64_t width, bool adjacent_taps,
         TileSize size);

  int64_t per_image() const { return rows.tiles() * columns.tiles(); }
  Tile operator[](int64_t index) const;

  // Queues for prefetching the part of x that tile `index` reads. `index` may be past the last.
  void look_ahead(const qops_tensor& x, int64_t index, Lookahead& lookahead) const;

  // The operands to allocate for a band, with slack for vectors that reach past the last pixel.
  int64_t band_size(int64_t pitch) const {
    return rows.extent() * columns.extent() * pitch + 2 * kVectorDepth;
  }
};

// Channels `first..first + count` of x, staged with `pitch` operands from pixel to pixel.
struct Channels {
  int64_t first, count, pitch;
};

// Fills `band` with the input of `tile`. Positions outside x get the operand for the real value 0.
void stage_tile(const qops_tensor& x, Encoding encode, const Tiling& tiling, const Tile& tile,
                Channels channels, Operand* band);

// Stages `count` pixels that lie inside x, `step` columns apart. Up to a vector past the last one
// may be overwritten.
void stage_pixels(const qops_tensor& x, Encoding encode, Pixel start, int64_t step, int64_t count,
                  Channels channels, Operand* target);

}  // namespace qops::QOPS_ISA::products
