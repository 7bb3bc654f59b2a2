#include "microkernel.h"

#include <array>

namespace qops::QOPS_ISA::products {
namespace {

struct Strip {
  const uint8_t* band;
  const int32_t *steps, *steps_end;
  const Sums *weights, *initial;
  int64_t pitch;
  Lookahead& data;
};

template <Reading kReading>
QOPS_INLINE Sums read_codes(const uint8_t* source, int vector) {
  if (kReading == Reading::kOwnLane) return load<Sums>(source + vector * kVectorBytes);
#if defined(__AVX512F__)
  if (kReading == Reading::kSplitLanes) return Sums(in_every_part(source));
#elif defined(__AVX2__)
  if (kReading == Reading::kSplitLanes) return Sums(load<long long>(source) + Register{});
#endif
  return load<uint32_t>(source) + Sums{};
}

// Each step prefetches a line of `data`, and one of `weights` where they stream by.
struct Prefetches {
  const uint8_t *data, *weights;
};

// Keeps the compiler from working a pointer out again at every use.
template <typename T>
QOPS_INLINE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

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
        const Sums codes = read_codes<kReading>(places[p] + *step, v);
        sums[p][v] = kReading == Reading::kWordLane ? dot_words(sums[p][v], codes, weights[v])
                                                    : dot(sums[p][v], codes, weights[v]);
      }
    }
    weights += kVectors;
  } while (++step != strip.steps_end);
  // In rising order, since a narrow panel's vectors reach into the next pixel.
  const int64_t pitch = strip.pitch;
#pragma GCC unroll 8
  for (int p = 0; p < kPixels; ++p) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(target + p * pitch + v * kLanes, sums[p][v]);
  }
}

// The vectors from one pixel's sums to the next one's, unless the panel is narrow.
template <int kVectors>
constexpr int kUsualPitch = kVectors == kStripVectors || kVectors > 2 ? kPanelVectors : kVectors;

// Short sums fill the registers, so the 32-bit ones stay in memory. `strip.initial` is laid out as
// they are. Assembly, for the reason that `dot` is.
template <int kSpan, int kVectors, int kPixels>
void multiply_spans([[maybe_unused]] const Strip& strip, [[maybe_unused]] const int32_t* pixels,
                    [[maybe_unused]] uint32_t* target, [[maybe_unused]] Prefetches ahead) {
#ifdef QOPS_SHORT_SUMS
  constexpr int kPitch = kUsualPitch<kVectors>;
  Sums narrow[kPixels * kPitch];
  const bool is_usual = strip.pitch == kPitch * kLanes;
  Sums* const sums = pinned(is_usual ? reinterpret_cast<Sums*>(target) : narrow);
  const uint8_t* places[kPixels];
#pragma GCC unroll 8
  for (int p = 0; p < kPixels; ++p) places[p] = pinned(strip.band + pixels[p]);
  const Sums *weights = strip.weights, *before = strip.initial;
  const int32_t* step = strip.steps;
  do {
    const int64_t offset = *step;
    Sums shorts[kPixels][kVectors], products;
#pragma GCC unroll 4
    for (int t = 0; t < kSpan; ++t, weights += kVectors, ahead.data += kLineBytes) {
      __builtin_prefetch(ahead.data, 0, 2);
      Sums w[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) w[v] = weights[v];
#pragma GCC unroll 8
      for (int p = 0; p < kPixels; ++p) {
        const Sums codes = load<uint32_t>(places[p] + offset + 4 * t) + Sums{};
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          Sums& sum = shorts[p][v];
          if (t == 0) {
            asm volatile("vpmaddubsw %2, %1, %0" : "=v"(sum) : "v"(codes), "v"(w[v]));
            continue;
          }
          asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                       : "+v"(sum), "=&v"(products)
                       : "v"(codes), "v"(w[v]));
          if (t < kSpan - 1) continue;
          sums[p * kPitch + v] = dot_halves(sum, Sums(Words{} + 1)) + before[p * kPitch + v];
        }
      }
    }
    before = sums;
  } while ((step += kSpan) != strip.steps_end);
#pragma GCC unroll 1
  for (int p = 0; !is_usual && p < kPixels; ++p) {
    std::memcpy(target + p * strip.pitch, narrow + p * kPitch, kVectors * kVectorBytes);
  }
#endif
}

template <Reading kReading, int kSpan, int kVectors, int kPixels>
constexpr auto loop_for() {
  if constexpr (kSpan > 1) {
    return multiply_spans<kSpan, kVectors, kPixels>;
  } else {
    return multiply<kReading, kVectors, kPixels>;
  }
}

template <Reading kReading, int kSpan, int kVectors, int... kLess>
void multiply_pixels(Strip strip, const int32_t* pixels, int count, uint32_t* target,
                     std::integer_sequence<int, kLess...>) {
  using Multiply = void (*)(const Strip&, const int32_t*, uint32_t*, Prefetches);
  static constexpr Multiply kByCount[] = {loop_for<kReading, kSpan, kVectors, kLess + 1>()...};
  constexpr int kMost = sizeof...(kLess);
  constexpr int kPitch = kUsualPitch<kVectors>;
  [[maybe_unused]] Sums initial[kMost * kPitch];
  if constexpr (kSpan > 1) {
    for (int p = 0; p < kMost; ++p) {
      for (int v = 0; v < kVectors; ++v) initial[p * kPitch + v] = strip.initial[v];
    }
    strip.initial = initial;
  }
  const int64_t steps = strip.steps_end - strip.steps, piece = steps * kLineBytes;
  const auto* own = reinterpret_cast<const uint8_t*>(strip.weights);
  const uint8_t* coming = own + steps * kVectors * kVectorBytes;
  for (int64_t fetched = 0; count; fetched += piece) {
    // The last two calls share what is left, since a lone pixel waits for its own sums.
    const int taken = count >= 2 * kMost ? kMost : count > kMost ? (count + 1) / 2 : count;
    const uint8_t* data = strip.data.take(piece);
    kByCount[taken - 1](strip, pixels, target, {data ? data : own, coming + fetched});
    pixels += taken, count -= taken, target += taken * strip.pitch;
  }
}

template <Reading kReading, int kSpan = 1, int kVectors = kStripVectors>
void multiply_strip(int vectors, const Strip& strip, const int32_t* pixels, int count,
                    uint32_t* target) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_strip<kReading, kSpan, kVectors - 1>(vectors, strip, pixels, count, target);
    }
  }
  constexpr int kPixels = kVectors == kStripVectors ? 6 : 8;
  multiply_pixels<kReading, kSpan, kVectors>(strip, pixels, count, target,
                                             std::make_integer_sequence<int, kPixels>{});
}

auto strip_loop_for(const Microkernel& kernel) {
#ifdef QOPS_SHORT_SUMS
  static constexpr std::array kBySpan{multiply_strip<Reading::kOneLane, 1>,
                                      multiply_strip<Reading::kOneLane, 2>,
                                      multiply_strip<Reading::kOneLane, 4>};
  return kBySpan[kernel.span / 2];
#else
  static constexpr std::array kByReading{
      multiply_strip<Reading::kOneLane>, multiply_strip<Reading::kWordLane>,
      multiply_strip<(kSplit > 1 ? Reading::kSplitLanes : Reading::kOneLane)>,
      multiply_strip<Reading::kOwnLane>};
  return kByReading[int(kernel.reading)];
#endif
}

}  // namespace

void Microkernel::operator()(const void* band, const int32_t* pixels, int64_t count, Sums* sums,
                             Lookahead& lookahead) const {
  const auto loop = strip_loop_for(*this);
  const bool split = reading == Reading::kSplitLanes;
  Strip strip{static_cast<const uint8_t*>(band), steps,    steps + step_count, weights, initial,
              split ? vectors * kLanes : pitch,  lookahead};
  for (int first = 0; first < vectors; first += kStripVectors) {
    const int taken = std::min(kStripVectors, vectors - first);
    loop(taken, strip, pixels, int(count), reinterpret_cast<uint32_t*>(sums + first));
    if (reading == Reading::kOwnLane) strip.band += taken * kVectorBytes;
    strip.weights += taken * step_count;
    strip.initial += taken;
  }
  if (split) add_runs(sums, count * pitch, kSplit);
}

}  // namespace qops::QOPS_ISA::products
