#include "microkernel.h"

#include <array>

namespace qops::QOPS_ISA::products {
namespace {

template <Reading kReading>
QOPS_INLINE auto read_codes(const uint8_t* source, [[maybe_unused]] int vector) {
  if constexpr (kReading == Reading::kOneLane) {
    return load_lane(source);
  } else if constexpr (kReading == Reading::kWordLane) {
    return load<uint32_t>(source) + Sums{};
  } else if constexpr (kReading == Reading::kOwnLane) {
    return load<Sums>(source + vector * kVectorBytes);
  } else {
#if defined(__AVX512F__)
    return Sums(in_every_part(source));
#else
    return Sums(load<long long>(source) + Register{});
#endif
  }
}

// Each step prefetches one cache line of `data`. Winograd's kernel, which streams through far more
// weights, also prefetches one line of `weights`.
struct Prefetches {
  const uint8_t *data, *weights;
};

// Computes a register tile of kPixels pixels by kVectors vectors of channels.
template <Reading kReading, int kVectors, int kPixels>
void multiply(const Strip& strip, const int32_t* pixels, uint32_t* target, Prefetches ahead) {
  Sums sums[kPixels][kVectors];
  const uint8_t* places[kPixels];
#pragma GCC unroll 8
  for (int p = 0; p < kPixels; ++p) {
    places[p] = pinned(strip.band + pixels[p]);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[p][v] = strip.initial[v];
  }
  const Sums* weights = strip.weights;
  const int32_t* step = strip.steps;
  do {
    __builtin_prefetch(ahead.data, 0, 2);
    ahead.data += kLineBytes;
    if (kReading == Reading::kWordLane)
      __builtin_prefetch(ahead.weights), ahead.weights += kLineBytes;
#pragma GCC unroll 8
    for (int p = 0; p < kPixels; ++p) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const auto codes = read_codes<kReading>(places[p] + *step, v);
        if constexpr (kReading == Reading::kWordLane) {
          sums[p][v] = dot_words(sums[p][v], codes, weights[v]);
        } else {
          sums[p][v] = dot(sums[p][v], codes, weights[v]);
        }
      }
    }
    weights += kVectors;
  } while (++step != strip.steps_end);
  // Store in rising order, so that each pixel overwrites what a narrow panel's last vector spilled
  // into it from the pixel before.
  const int64_t pitch = strip.pitch;
#pragma GCC unroll 8
  for (int p = 0; p < kPixels; ++p) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(target + p * pitch + v * kLanes, sums[p][v]);
  }
}

// Splits `count` pixels into register tiles. `kLess` lists each tile size minus one.
template <Reading kReading, int kVectors, int... kLess>
void multiply_pixels(const Strip& strip, const int32_t* pixels, int count, uint32_t* target,
                     std::integer_sequence<int, kLess...>) {
  static constexpr std::array kByCount{multiply<kReading, kVectors, kLess + 1>...};
  constexpr int kMost = sizeof...(kLess);
  const int64_t steps = strip.steps_end - strip.steps, piece = steps * kLineBytes;
  const auto* own = reinterpret_cast<const uint8_t*>(strip.weights);
  const uint8_t* coming = own + steps * kVectors * kVectorBytes;
  for (int64_t fetched = 0; count; fetched += piece) {
    // The last two tiles share the remainder evenly, since a tile of very few pixels has too few
    // accumulators to hide the latency of the multiply-add.
    const int taken = count >= 2 * kMost ? kMost : count > kMost ? (count + 1) / 2 : count;
    const uint8_t* data = strip.data.take(piece);
    kByCount[taken - 1](strip, pixels, target, {data ? data : own, coming + fetched});
    pixels += taken, count -= taken, target += taken * strip.pitch;
  }
}

template <Reading kReading, int kVectors = kStripVectors>
void multiply_strip(int vectors, const Strip& strip, const int32_t* pixels, int count,
                    uint32_t* target) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_strip<kReading, kVectors - 1>(vectors, strip, pixels, count, target);
    }
  }
  constexpr int kPixels = kVectors == kStripVectors ? 6 : 8;
  multiply_pixels<kReading, kVectors>(strip, pixels, count, target,
                                      std::make_integer_sequence<int, kPixels>{});
}

}  // namespace

void Microkernel::operator()(const void* band, const int32_t* pixels, int64_t count, uint32_t* sums,
                             Lookahead& lookahead) const {
  static constexpr std::array kByReading{
      multiply_strip<Reading::kOneLane>,
      multiply_strip<(kHasWinograd ? Reading::kWordLane : Reading::kOneLane)>,
      multiply_strip<(kSplit > 1 ? Reading::kSplitLanes : Reading::kOneLane)>,
      multiply_strip<Reading::kOwnLane>};
  const bool split = reading == Reading::kSplitLanes;
  each_strip(band, split ? vectors * kLanes : pitch, sums, lookahead,
             [&](const Strip& strip, int taken, uint32_t* target) {
               if (unit) return unit->multiply(strip, taken, pixels, int(count), target);
               kByReading[int(reading)](taken, strip, pixels, int(count), target);
             });
  if (split) add_runs(reinterpret_cast<Sums*>(sums), count * pitch, kSplit);
}

}  // namespace qops::QOPS_ISA::products
