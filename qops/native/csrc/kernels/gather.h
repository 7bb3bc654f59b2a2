// Gathering pixels from a dense row by index. The indices are planned once and used for many rows.
#pragma once

#include "bytes.h"
#include "scratch.h"

namespace qops::QOPS_ISA {

// A gather may read past the source row and write past the target row by up to `kVectorBytes`.
class Gather {
 public:
  // Pixel `i` of the result is pixel `index(i)` of the source. A pixel has `bytes` bytes.
  template <typename Index>
  void plan(int64_t pixels, int64_t bytes, const Index& index) {
    bytes_ = bytes;
    count_ = 0;
    pieces_ = scratch_.get<Piece>(pixels);
    for (int64_t i = 0; i < pixels; ++i) {
      const int64_t source = index(i) * bytes, target = i * bytes;
      if (!count_ || !fits(pieces_[count_ - 1], source, target)) {
        pieces_[count_++] = {source, target, {}};
      }
      if (bytes >= kPartBytes) continue;
      Piece& piece = pieces_[count_ - 1];
      for (int64_t j = 0; j < bytes; ++j) {
        piece.picks[target - piece.target + j] = uint8_t(source - piece.source + j);
      }
    }
  }

  void operator()(const uint8_t* source, uint8_t* target) const {
    if (bytes_ >= kVectorBytes) return copy<Bytes>(source, target);
    if (bytes_ >= kPartBytes) return copy<Part>(source, target);
    for (const Piece *piece = pieces_, *end = pieces_ + count_; piece < end; ++piece) {
      const Part window = load<Part>(source + piece->source);
      store(target + piece->target, look_up(window, load<Part>(piece->picks)));
    }
  }

 private:
  // One pixel of 16 bytes or more, or as many smaller pixels as one 16-byte shuffle can move.
  // `picks` holds the indices of that shuffle.
  struct Piece {
    int64_t source, target;
    uint8_t picks[kPartBytes];
  };

  // Whether one more pixel fits in the 16 bytes that `piece` loads and stores. Indices never
  // decrease, so the load can start at the piece's first pixel.
  bool fits(const Piece& piece, int64_t source, int64_t target) const {
    return std::max(source - piece.source, target - piece.target) + bytes_ <= kPartBytes;
  }

  template <typename Chunk>
  void copy(const uint8_t* source, uint8_t* target) const {
    const int64_t bytes = bytes_;
    for (const Piece *piece = pieces_, *end = pieces_ + count_; piece < end; ++piece) {
      const uint8_t* from = source + piece->source;
      uint8_t* to = target + piece->target;
      for (int64_t i = 0; i < bytes; i += sizeof(Chunk)) store(to + i, load<Chunk>(from + i));
    }
  }

  Piece* pieces_;
  int64_t count_, bytes_;
  Scratch scratch_;
};

}  // namespace qops::QOPS_ISA
