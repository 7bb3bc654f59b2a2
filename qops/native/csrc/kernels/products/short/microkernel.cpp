// The microkernel for short sums (../short_sums.h). The 16-bit accumulators fill the registers, so
// the 32-bit sums stay in memory unless a span is a single step.
#include "products/microkernel.h"

#include <array>

namespace qops::QOPS_ISA::products {
namespace {

// The pixels to multiply. If `count` is odd, the sums of one extra pixel are written after them.
struct Pixels {
  const int32_t* places;
  const uint32_t* corrections;
  int count;
};

template <int kPixels, int kVectors, typename Body>
QOPS_INLINE void each(const Body& body) {
#pragma GCC unroll 32
  for (int i = 0; i < kPixels * kVectors; ++i) body(i / kVectors, i % kVectors);
}

// Accumulates one span of steps in 16 bits, then calls `finish(pixel, vector, sums)` with each
// result widened to 32 bits.
template <bool kCentred, int kSpan, int kVectors, int kPixels, typename Finish>
QOPS_INLINE void multiply_span(const uint8_t* const (&places)[kPixels], int64_t offset,
                               const Sums* weights, const Finish& finish) {
  Sums shorts[kPixels][kVectors];
#pragma GCC unroll 4
  for (int t = 0; t < kSpan; ++t, weights += kVectors) {
    Sums w[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) w[v] = weights[v];
#pragma GCC unroll 8
    for (int p = 0; p < kPixels; ++p) {
      const Sums codes = load_lane(places[p] + offset + 4 * t);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Sums a = kCentred ? w[v] : codes, b = kCentred ? codes : w[v];
        Sums& sum = shorts[p][v];
        sum = t ? x86::add_vpmaddubsw(sum, a, b) : x86::vpmaddubsw(a, b);
        if (t == kSpan - 1) finish(p, v, dot_halves(sum, Sums(Words{} + 1)));
      }
    }
  }
  asm volatile("" ::: "memory");  // Or the compiler would try to keep all sums in registers.
}

// Multiplies the pixels in register tiles of kPixels. The loop assumes that consecutive pixels'
// sums are kPitch vectors apart. For any other pitch, it sums into `ragged` and copies from there.
template <bool kCentred, int kSpan, int kVectors, int kPitch, int kPixels>
void multiply(const Strip& strip, Pixels pixels, uint32_t* target) {
  Sums ragged[kPixels * kPitch];
  const bool is_usual = strip.pitch == kPitch * kLanes;
  const int32_t* const end = strip.steps_end;
  for (int first = 0; first < pixels.count; first += kPixels, target += kPixels * strip.pitch) {
    Sums* const sums = pinned(is_usual ? reinterpret_cast<Sums*>(target) : ragged);
    const uint8_t* places[kPixels];
#pragma GCC unroll 8
    for (int p = 0; p < kPixels; ++p) {
      const int own = p < kPixels - 1 ? first + p : std::min(first + p, pixels.count - 1);
      places[p] = pinned(strip.band + pixels.places[own]);
    }
    const auto initial = [&, corrections = pixels.corrections + kCentred * first](int p, int v) {
      return strip.initial[v] + (kCentred ? corrections[p] : 0);
    };
    const Sums* weights = strip.weights;
    const int32_t* step = strip.steps;
    const uint8_t* ahead = strip.data.take((end - step) * kLineBytes);
    if (!ahead) ahead = reinterpret_cast<const uint8_t*>(weights);
    const auto advance = [&]() __attribute__((always_inline)) {
      for (int t = 0; t < kSpan; ++t, ahead += kLineBytes) __builtin_prefetch(ahead, 0, 2);
      return weights += kSpan * kVectors, (step += kSpan) != end;
    };
    if constexpr (kSpan == 1) {
      Sums wide[kPixels][kVectors];
      each<kPixels, kVectors>([&](int p, int v) { wide[p][v] = initial(p, v); });
      do {
        each<kPixels, kVectors>([&](int p, int v) {
          const Sums codes = load_lane(places[p] + *step), w = weights[v];
          wide[p][v] = x86::saturating_dot(wide[p][v], kCentred ? w : codes, kCentred ? codes : w);
        });
      } while (advance());
      each<kPixels, kVectors>([&](int p, int v) { sums[p * kPitch + v] = wide[p][v]; });
    } else {
      multiply_span<kCentred, kSpan, kVectors>(places, *step, weights, [&](int p, int v, Sums s) {
        sums[p * kPitch + v] = s + initial(p, v);
      });
      while (advance()) {
        multiply_span<kCentred, kSpan, kVectors>(
            places, *step, weights, [&](int p, int v, Sums s) { sums[p * kPitch + v] += s; });
      }
    }
#pragma GCC unroll 1
    for (int p = 0; !is_usual && p < kPixels; ++p) {
      for (int v = 0; v < kVectors; ++v) {
        store(target + p * strip.pitch + v * kLanes, ragged[p * kPitch + v]);
      }
    }
  }
}

template <bool kCentred, int kSpan, int kVectors, int kPitch>
void multiply_pixels(const Strip& strip, Pixels all, uint32_t* target) {
  constexpr int kMost = kVectors == kStripVectors ? 6 : 8;
  // The last register tile may be one pixel short. Any other remainder goes in tiles of two.
  const int whole = std::min(all.count, (all.count + 1) / kMost * kMost);
  multiply<kCentred, kSpan, kVectors, kPitch, kMost>(strip, {all.places, all.corrections, whole},
                                                     target);
  if (whole == all.count) return;
  const Pixels rest{all.places + whole, all.corrections + kCentred * whole, all.count - whole};
  multiply<kCentred, kSpan, kVectors, kPitch, 2>(strip, rest, target + whole * strip.pitch);
}

template <bool kCentred, int kSpan, int kVectors = kStripVectors>
void multiply_strip(int vectors, const Strip& strip, Pixels pixels, uint32_t* target) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_strip<kCentred, kSpan, kVectors - 1>(vectors, strip, pixels, target);
    }
  }
  // Only a panel of one or two vectors has a pitch below kPanel: see `Panels::operator[]`.
  constexpr int kDense = kVectors > 2 ? kPanelVectors : kVectors;
  (strip.pitch == kPanel
       ? multiply_pixels<kCentred, kSpan, kVectors, kPanelVectors>
       : multiply_pixels<kCentred, kSpan, kVectors, kDense>)(strip, pixels, target);
}

}  // namespace

void Microkernel::operator()(const void* band, const int32_t* pixels, int64_t count, uint32_t* sums,
                             Lookahead& lookahead) const {
  static constexpr std::array kLoops{multiply_strip<false, 1>, multiply_strip<false, 2>,
                                     multiply_strip<false, 4>, multiply_strip<true, 1>,
                                     multiply_strip<true, 2>,  multiply_strip<true, 4>};
  each_strip(band, pitch, sums, lookahead, [&](const Strip& strip, int vectors, uint32_t* target) {
    kLoops[(corrections ? 3 : 0) + span / 2](vectors, strip, {pixels, corrections, int(count)},
                                             target);
  });
}

}  // namespace qops::QOPS_ISA::products
