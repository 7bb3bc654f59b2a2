#include "outliers.h"

#include <numeric>

#include "products/short_sums.h"

namespace qops::QOPS_ISA::products {

void Outliers::List::index(int64_t pixels) {
  if (items.empty()) return;
  starts.assign(pixels + 1, 0);
  for (const Outlier& each : items) ++starts[each.pixel + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
}

// Sets `totals_` to the sum of each band pixel's centred codes. Taking kLanes pixels at a time lets
// them share the horizontal adds.
void Outliers::total_pixels(const uint8_t* band, int64_t band_pixels) {
  totals_.resize(band_pixels + kLanes);
  const int64_t inputs = inputs_, last = (inputs - 1) / kVectorBytes * kVectorBytes;
  Sums inside;
  for (int lane = 0; lane < kLanes; ++lane) inside[lane] = -uint32_t(last + 4 * lane < inputs);
  const auto total = [](Sums codes) { return Sums(QOPS_X86(sad_epu8, codes, Bytes{})); };
  for (int64_t first = 0; first < band_pixels; first += kLanes) {
    Sums sums[kLanes / 2 + 1];
    for (int p = 0; p < kLanes; p += 2) {
      Sums pair[2];
      for (int i = 0; i < 2; ++i) {
        const uint8_t* pixel = band + std::min(first + p + i, band_pixels - 1) * inputs;
        pair[i] = total(load<Sums>(pixel + last) & inside);
        for (int64_t k = 0; k < last; k += kVectorBytes) pair[i] += total(load<Sums>(pixel + k));
      }
      sums[p / 2] = add_neighbours(pair[0], pair[1]);
    }
    add_runs(sums, kLanes, kLanes / 2);
    store(&totals_[first], sums[0] - inputs_ * plan_.centre);
  }
}

// Records the lane at byte `place` of the band, split into as many parts as it takes to keep each
// pair of codes within the plan's limit.
void Outliers::take_lane(uint32_t place, uint32_t codes) {
  const uint32_t pixel = place / inputs_, step = place % inputs_ / 4;
  const int most = plan_.most, largest = plan_.weight_offset ? 127 : 255;
  int left[4];
  for (int i = 0; i < 4; ++i) left[i] = int(codes >> 8 * i & 0xff) - plan_.centre;
  // The first code of a pair takes all that it can, and the second what room is left for its sign.
  do {
    uint32_t parts = 0;
    for (int i = 0; i < 4; i += 2) {
      const int a = std::clamp(left[i], -largest, largest);
      const int b = std::clamp(left[i + 1], std::max(-largest, -most - std::min(a, 0)),
                               std::min(largest, most - std::max(a, 0)));
      left[i] -= a, left[i + 1] -= b;
      parts |= uint32_t(uint8_t(a) | uint8_t(b) << 8) << 8 * i;
    }
    in_band_.items.push_back({pixel, step, parts});
  } while (left[0] | left[1] | left[2] | left[3]);
}

void Outliers::take(uint8_t* band, int64_t band_pixels) {
  in_band_.items.clear();
  const int64_t size = band_pixels * inputs_;
  const Bytes centre = Bytes{} + plan_.centre;
  const bool is_centred = plan_.weight_offset;
  // With seven-bit weights and a span of one step, no pair of uncentred codes can overflow.
  if (!is_centred && plan_.most >= 2 * 255 * plan_.span) return;
  store(band + size, centre);
  if (is_centred) total_pixels(band, band_pixels);
  with_outlier_test(plan_, [&](const auto test) {
    for (int64_t i = 0; i < size; i += kVectorBytes) {
      const Bytes codes = load<Bytes>(band + i);
      if (is_centred) store(band + i, codes - centre);
      for (uint32_t lanes = test(codes); __builtin_expect(lanes, 0); lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        take_lane(uint32_t(i) + 4 * lane, Sums(codes)[lane]);
        store(band + i + 4 * lane, uint32_t{0});
      }
    }
  });
  in_band_.index(band_pixels);
}

void Outliers::place(const int32_t* pixels, int64_t count, const int32_t* steps,
                     int64_t step_count) {
  const uint32_t tap_steps = inputs_ / 4, factor = -uint32_t{plan_.weight_offset};
  pixels_match_ = step_count == tap_steps && pixels[count - 1] == (count - 1) * inputs_;
  in_result_.items.clear();
  if (factor) corrections_.resize(count + 1);
  if (pixels_match_) {
    for (int64_t p = 0; factor && p < count; ++p) corrections_[p] = factor * totals_[p];
    return;
  }
  const bool has_any = !in_band_.items.empty();
  if (!factor && !has_any) return;
  const double to_pixels = 1.0 / inputs_;  // Quicker than a division, and exact for multiples.
  for (uint32_t pixel = 0; pixel < count; ++pixel) {
    uint32_t total = 0;
    for (uint32_t tap = 0; tap < step_count; tap += tap_steps) {
      const auto source = int32_t((pixels[pixel] + steps[tap] + 1) * to_pixels);
      if (factor) total += totals_[source];
      if (!has_any) continue;
      for (uint32_t i = in_band_.starts[source]; i < in_band_.starts[source + 1]; ++i) {
        const Outlier& each = in_band_.items[i];
        in_result_.items.push_back({pixel, tap + each.step, each.codes});
      }
    }
    if (factor) corrections_[pixel] = factor * total;
  }
  in_result_.index(count);
}

template <int kVectors>
void Outliers::add_vectors(const Microkernel& kernel, const Outlier* each, const Outlier* end,
                           int64_t first, uint32_t* sums) const {
  if constexpr (kVectors > 1) {
    if (kernel.vectors < kVectors) return add_vectors<kVectors - 1>(kernel, each, end, first, sums);
  }
  const int64_t pitch = kernel.pitch, steps = kernel.step_count;
  Sums* const weights = const_cast<Sums*>(kernel.weights);
  const bool is_centred = plan_.weight_offset;
  // The last vector of a narrow panel reaches into the next pixel.
  Sums own;
  for (int lane = 0; lane < kLanes; ++lane) own[lane] = -((kVectors - 1) * kLanes + lane < pitch);
  for (; each < end; ++each) {
    const Outlier outlier = *each;
    uint32_t* target = sums + (outlier.pixel - first) * pitch;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v, target += kLanes) {
      const Sums codes = v == kVectors - 1 ? outlier.codes & own : outlier.codes + Sums{};
      const Sums before = load<Sums>(target), w = Column(weights, kVectors, steps, v)[outlier.step];
      store(target, is_centred ? dot(before, w, codes) : dot(before, codes, w));
    }
  }
}

void Outliers::add(const Microkernel& kernel, int64_t first, int64_t count, uint32_t* sums) const {
  const List& list = pixels_match_ ? in_band_ : in_result_;
  if (list.items.empty()) return;
  const Outlier* const items = list.items.data();
  add_vectors<kPanelVectors>(kernel, items + list.starts[first], items + list.starts[first + count],
                             first, sums);
}

}  // namespace qops::QOPS_ISA::products
