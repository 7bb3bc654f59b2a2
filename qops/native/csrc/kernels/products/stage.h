// Copying the input that a tile of the result reads into a dense, padded band of operands.
#pragma once

#include "lookahead.h"
#include "product.h"

namespace qops::QOPS_ISA::products {

// How a tile lies in its band along the height or the width. The band holds either the whole
// span that the windows cover or, where stride or dilation leave gaps, one segment for each tap.
struct Axis {
  int64_t taps, stride, dilation, padding;
  int64_t outputs;  // Of the whole result.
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

struct TileSize {
  int64_t pixels;       // To aim for.
  int64_t least_rows;   // Neighbouring tiles stage the rows between them twice.
  int64_t band_pixels;  // A limit, which makes tiles smaller.
};

struct Tiling {
  Axis rows, columns;

  // Of a result of this height and width. `adjacent_taps` is about the width.
  Tiling(const qops_window& window, int64_t height, int64_t width, bool adjacent_taps,
         TileSize size);

  int64_t per_image() const { return rows.tiles() * columns.tiles(); }
  Tile operator[](int64_t index) const;

  // Adds what a tile reads of x, if there is such a tile.
  void look_ahead(const qops_tensor& x, int64_t index, Lookahead& lookahead) const;

  // With room for vectors that reach past the last pixel.
  int64_t band_size(int64_t pitch) const {
    return rows.extent() * columns.extent() * pitch + 2 * kVectorDepth;
  }
};

// Channels `first..first + count` of x, staged with `pitch` operands from pixel to pixel.
struct Channels {
  int64_t first, count, pitch;
};

void stage_tile(const qops_tensor& x, Encoding encode, const Tiling& tiling, const Tile& tile,
                Channels channels, Operand* band);

// `count` pixels that are inside x, `step` columns apart. It may write a vector past them.
void stage_pixels(const qops_tensor& x, Encoding encode, Pixel start, int64_t step, int64_t count,
                  Channels channels, Operand* target);

}  // namespace qops::QOPS_ISA::products
