// Transposing tiles of bytes between a planar layout (RRR… GGG… BBB…) and a packed, or interleaved,
// one (RGB RGB …).
#pragma once

#include <cstdint>

namespace qops::QOPS_ISA {

// A list of tiles to transpose. A tile is 16 groups (such as pixels) of `width` bytes. On the
// planar side, byte `k` of all its groups is a run of 16 at offset `planes[k]`. On the packed side,
// its groups are `pitch` apart, which must equal the width unless that is 16.
struct Tiles {
  int64_t count;                   // A multiple of `kParts`.
  const int64_t *planar, *packed;  // The offset of each tile on either side.
  const int64_t* planes;
  int64_t pitch;

  // How the `kParts` tiles that are transposed together in one vector lie on the planar side. With
  // `kPaired`, two planes alternate in runs of 16 bytes, as in a channels-last pixel shuffle by 2
  // that yields 16 channels.
  enum Spacing { kScattered, kAdjacent, kPaired } spacing = kScattered;
  bool packed_is_dense = false;

  // Sets `spacing` and `packed_is_dense`, which allow loads and stores of whole vectors instead of
  // 16-byte parts.
  void find_whole_vectors(int64_t width);
};

using Transpose = void (*)(const Tiles&, const uint8_t* source, uint8_t* target);

// Returns the transpose for a width of 2 to 16: planar to packed if `packs`, or else the reverse.
Transpose transpose_for(int width, bool packs);

}  // namespace qops::QOPS_ISA
