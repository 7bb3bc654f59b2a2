// Transposing tiles of bytes between planes and packed groups.
#pragma once

#include <cstdint>

namespace qops::QOPS_ISA {

// A tile is 16 groups of `width` bytes. On the planar side, byte `k` of all its groups is a run of
// 16 at `planes[k]`. On the packed side its groups are `pitch` apart, which must equal the width
// unless that is 16.
struct Tiles {
  int64_t count;                   // A multiple of `kParts`.
  const int64_t *planar, *packed;  // The offset of each tile on either side.
  const int64_t* planes;
  int64_t pitch;

  // How the tiles that share a vector lie on the planar side. Paired planes alternate in runs of
  // 16, as in a channels-last shuffle by 2 to 16 channels.
  enum Spacing { kScattered, kAdjacent, kPaired } spacing = kScattered;
  bool packed_is_dense = false;

  // Sets the two above, which allow whole vectors to be moved where otherwise parts are.
  void find_whole_vectors(int64_t width);
};

using Transpose = void (*)(const Tiles&, const uint8_t* source, uint8_t* target);

// For a width of 2 to 16.
Transpose transpose_for(int width, bool packs);

}  // namespace qops::QOPS_ISA
