// Transposes are built from perfect shuffles, which interleave the two halves of a tile's bytes.
//
// Number the 16·W bytes of a tile of width W in order. A perfect shuffle doubles each byte's number
// modulo 16·W - 1. Unpacking must multiply that number by 16, and packing by W, which is the
// inverse. So four shuffles unpack any width, four inverse shuffles pack it, and log₂ W shuffles
// pack a width that is a power of two.
#include "transpose.h"

#include <array>
#include <utility>

#include "bytes.h"

namespace qops::QOPS_ISA {
namespace {

template <int kWidth>
using Vectors = std::array<Bytes, kWidth>;

template <int... k>
using Indices = std::integer_sequence<int, k...>;

// One perfect shuffle. Each 16-byte part of the vectors belongs to a separate tile.
template <int kWidth, int... k>
QOPS_INLINE Vectors<kWidth> shuffle(const Vectors<kWidth>& v, Indices<k...>) {
  const auto aligned = [](Bytes x) { return kWidth % 2 ? swap_halves(x) : x; };
  return {zip<k % 2>(v[k / 2], aligned(v[(kWidth + k) / 2]))...};
}

// The inverse of `shuffle`: the even bytes, then the odd bytes.
template <int kWidth, int... k>
QOPS_INLINE Vectors<kWidth> unshuffle(const Vectors<kWidth>& v, Indices<k...>) {
  const Words halves[] = {(Words(v[k]) & 0xff)..., (Words(v[k]) >> 8)...};
  return {narrow(halves[2 * k], halves[2 * k + 1])...};
}

// The same inverse shuffle, on whole 16-byte parts instead of bytes.
template <int kWidth, int... k>
QOPS_INLINE Vectors<kWidth> unshuffle_parts(const Vectors<kWidth>& v, Indices<k...>) {
  return {unzip_parts<(2 * k >= kWidth), (2 * k + 1 >= kWidth)>(v[2 * k % kWidth],
                                                                v[(2 * k + 1) % kWidth])...};
}

// Interleaves the planes within each 16-byte part.
template <int kWidth, int... k>
QOPS_INLINE Vectors<kWidth> interleave(Vectors<kWidth> v, Indices<k...> each) {
#ifdef __AVX2__
  // For three planes, as in RGB or a shuffle by 3, picking each result's bytes out of every plane
  // takes 15 instructions where the inverse shuffles take 36.
  if constexpr (kWidth == 3) {
    static constexpr auto kPicks = [] {
      std::array<std::array<uint8_t, 48>, 3> picks{};
      for (int plane = 0; plane < 3; ++plane) {
        for (int i = 0; i < 48; ++i) picks[plane][i] = uint8_t(i % 3 == plane ? i / 3 : 0x80);
      }
      return picks;
    }();
    const auto from = [&](int plane, int part) {
      return pick(v[plane], in_every_part(kPicks[plane].data() + kPartBytes * part));
    };
    return {(from(0, k) | from(1, k) | from(2, k))...};
  }
#endif
  constexpr bool kIsPowerOfTwo = !(kWidth & (kWidth - 1));
#pragma GCC unroll 4
  for (int product = 1; product < (kIsPowerOfTwo ? kWidth : 16); product *= 2) {
    v = kIsPowerOfTwo ? shuffle<kWidth>(v, each) : unshuffle<kWidth>(v, each);
  }
  return v;
}

template <int kWidth, int... k>
void pack(const Tiles& tiles, const uint8_t* source, uint8_t* target) {
  constexpr Indices<k...> each;
  const int64_t pitch = kWidth == kPartBytes ? tiles.pitch : kPartBytes;
  const int64_t planes[] = {tiles.planes[k]...};
  const bool whole_loads = tiles.spacing == Tiles::kAdjacent;
  const bool whole_stores = tiles.packed_is_dense;
  const int64_t *from = tiles.planar, *to = tiles.packed;
  for (const int64_t* end = from + tiles.count; from < end; from += kParts, to += kParts) {
    Vectors<kWidth> v = whole_loads ? Vectors<kWidth>{load<Bytes>(source + *from + planes[k])...}
                                    : Vectors<kWidth>{load_parts(source + planes[k], from)...};
    v = interleave<kWidth>(v, each);
    if (whole_stores) {
      if constexpr (kParts >= 2) v = unshuffle_parts<kWidth>(v, each);
      if constexpr (kParts == 4) v = unshuffle_parts<kWidth>(v, each);
      uint8_t* first = target + *to;
      (store(first + k * kVectorBytes, v[k]), ...);
    } else {
      int64_t offsets[kParts];
      std::copy_n(to, kParts, offsets);
      (store_parts(target + k * pitch, offsets, v[k]), ...);
    }
  }
}

template <int kWidth, int... k>
void unpack(const Tiles& tiles, const uint8_t* source, uint8_t* target) {
  const int64_t pitch = kWidth == kPartBytes ? tiles.pitch : kPartBytes;
  const int64_t planes[] = {tiles.planes[k]...};
  const Tiles::Spacing spacing = tiles.spacing;
  // Only narrow tiles gain from whole-vector loads. Wider ones hide their loads behind shuffles.
  const bool whole_loads = (kWidth == 2 || kWidth == 4) && tiles.packed_is_dense;
  const int64_t *from = tiles.packed, *to = tiles.planar;
  for (const int64_t* end = from + tiles.count; from < end; from += kParts, to += kParts) {
    Vectors<kWidth> v;
    if (whole_loads) {
      v = {load<Bytes>(source + *from + k * kVectorBytes)...};
      for (int parts = 1; parts < kParts; parts *= 2)
        v = {zip_parts<k % 2>(v[k / 2], v[(kWidth + k) / 2])...};
    } else {
      v = {load_parts(source + k * pitch, from)...};
    }
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) v = shuffle<kWidth>(v, Indices<k...>());
    uint8_t* first = target + *to;
    if (spacing == Tiles::kAdjacent) {
      (store(first + planes[k], v[k]), ...);
    } else if (kWidth == 4 && spacing == Tiles::kPaired) {
      (store(first + planes[k & 2] + k % 2 * kVectorBytes,
             zip_parts<k % 2>(v[k & 2], v[(k & 2) + 1])),
       ...);
    } else {
      int64_t offsets[kParts];
      std::copy_n(to, kParts, offsets);
      (store_parts(target + planes[k], offsets, v[k]), ...);
    }
  }
}

template <int... k>
constexpr std::array<Transpose, 2> both_ways(Indices<k...>) {
  return {unpack<sizeof...(k), k...>, pack<sizeof...(k), k...>};
}

template <int... i>
constexpr auto every_width(Indices<i...>) {
  return std::array{both_ways(std::make_integer_sequence<int, i + 2>())...};
}

// Whether the offsets are `step` apart within each set of `kParts` tiles that share a vector.
bool are_spaced(const int64_t* offsets, int64_t count, int64_t step) {
  for (int64_t i = 0; i < count; i += kParts) {
    for (int j = 1; j < kParts; ++j) {
      if (offsets[i + j] != offsets[i] + j * step) return false;
    }
  }
  return true;
}

}  // namespace

void Tiles::find_whole_vectors(int64_t width) {
  packed_is_dense =
      width == pitch && width <= kPartBytes && are_spaced(packed, count, width * kPartBytes);
  const bool has_pairs =
      width == 4 && planes[1] - planes[0] == kPartBytes && planes[3] - planes[2] == kPartBytes;
  spacing = are_spaced(planar, count, kPartBytes)                    ? kAdjacent
            : has_pairs && are_spaced(planar, count, 2 * kPartBytes) ? kPaired
                                                                     : kScattered;
}

Transpose transpose_for(int width, bool packs) {
  static constexpr auto kTransposes = every_width(std::make_integer_sequence<int, 15>());
  return kTransposes[width - 2][packs];
}

}  // namespace qops::QOPS_ISA
