// Number the 16·W bytes of a tile in order. A perfect shuffle of them doubles each byte's number
// modulo 16·W - 1. Unpacking multiplies it by 16 and packing by W, which is the inverse. So four
// shuffles unpack any width, four inverse shuffles pack it, and log₂ W shuffles pack a power of
// two.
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

template <int kWidth, int... k>
QOPS_INLINE Vectors<kWidth> shuffle(const Vectors<kWidth>& v, Indices<k...>) {
  const auto aligned = [](Bytes x) { return kWidth % 2 ? swap_halves(x) : x; };
  return {zip<k % 2>(v[k / 2], aligned(v[(kWidth + k) / 2]))...};
}

template <int kWidth, int... k>
QOPS_INLINE Vectors<kWidth> unshuffle(const Vectors<kWidth>& v, Indices<k...>) {
  const Words halves[] = {(Words(v[k]) & 0xff)..., (Words(v[k]) >> 8)...};
  return {narrow(halves[2 * k], halves[2 * k + 1])...};
}

template <int kWidth, bool kPacks, int... k>
void transpose(const Tiles& tiles, const uint8_t* source, uint8_t* target) {
  constexpr Indices<k...> each;
  const int64_t pitch = kWidth == kPartBytes ? tiles.pitch : kPartBytes;
  const int64_t planes[] = {tiles.planes[k]...};
  const int64_t* from = kPacks ? tiles.planar : tiles.packed;
  const int64_t* to = kPacks ? tiles.packed : tiles.planar;
  for (const int64_t* end = from + tiles.count; from < end; from += kParts, to += kParts) {
    Vectors<kWidth> v{load_parts(source + (kPacks ? planes[k] : k * pitch), from)...};
    constexpr bool kInverts = kPacks && (kWidth & (kWidth - 1));
#pragma GCC unroll 4
    for (int product = 1; product < (kPacks && !kInverts ? kWidth : 16); product *= 2) {
      v = kInverts ? unshuffle<kWidth>(v, each) : shuffle<kWidth>(v, each);
    }
    const auto store_parts = [&](auto index) __attribute__((always_inline)) {
      if constexpr (index < kParts) {
        uint8_t* tile = target + to[index];
        (store(tile + (kPacks ? k * pitch : planes[k]), part<index>(v[k])), ...);
      }
    };
    store_parts(std::integral_constant<int, 0>());
    store_parts(std::integral_constant<int, 1>());
    store_parts(std::integral_constant<int, 2>());
    store_parts(std::integral_constant<int, 3>());
  }
}

template <int... k>
constexpr std::array<Transpose, 2> both_ways(Indices<k...>) {
  return {transpose<sizeof...(k), false, k...>, transpose<sizeof...(k), true, k...>};
}

template <int... i>
constexpr auto every_width(Indices<i...>) {
  return std::array{both_ways(std::make_integer_sequence<int, i + 2>())...};
}

}  // namespace

Transpose transpose_for(int width, bool packs) {
  static constexpr auto kTransposes = every_width(std::make_integer_sequence<int, 15>());
  return kTransposes[width - 2][packs];
}

}  // namespace qops::QOPS_ISA
