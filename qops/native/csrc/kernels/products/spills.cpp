#ifdef QOPS_SHORT_SUMS

#include "spills.h"

#include <numeric>

#include "short_sums.h"

namespace qops::QOPS_ISA::products {

void Spills::List::index(int64_t pixels) {
  if (spills.empty()) return;
  starts.assign(pixels + 1, 0);
  for (const Spill& spill : spills) ++starts[spill.pixel + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
}

void Spills::take(uint8_t* band, int64_t band_pixels, int64_t inputs, int span) {
  inputs_ = uint32_t(inputs);
  auto& spills = in_band_.spills;
  spills.clear();
  const int64_t size = band_pixels * inputs;
  store(band + size, Bytes{});
  for (int64_t i = 0; i < size; i += kVectorBytes) {
    for (uint32_t lanes = crowded_lanes(load<Bytes>(band + i), span); lanes; lanes &= lanes - 1) {
      const uint32_t place = uint32_t(i) + 4 * __builtin_ctz(lanes);
      const uint32_t pixel = place / inputs_, step = place % inputs_ / 4;
      uint32_t codes = load<uint32_t>(band + place);
      store(band + place, uint32_t{0});
      const uint32_t pairs = (codes & 0x00ff00ff) + (codes >> 8 & 0x00ff00ff);
      if (std::max(pairs & 0xffff, pairs >> 16) > kMostCodeSum) {
        const uint32_t half = codes >> 1 & 0x7f7f7f7f;
        spills.push_back({pixel, step, half});
        codes -= half;
      }
      spills.push_back({pixel, step, codes});
    }
  }
  in_band_.index(band_pixels);
}

void Spills::place(const int32_t* pixels, int64_t count, const int32_t* steps, int64_t step_count) {
  in_result_.spills.clear();
  if (in_band_.spills.empty()) return;
  for (uint32_t pixel = 0; pixel < count; ++pixel) {
    for (uint32_t tap = 0; tap < step_count; tap += inputs_ / 4) {
      const uint32_t* range = &in_band_.starts[uint32_t(pixels[pixel] + steps[tap]) / inputs_];
      for (uint32_t i = range[0]; i < range[1]; ++i) {
        const Spill& spill = in_band_.spills[i];
        in_result_.spills.push_back({pixel, tap + spill.step, spill.codes});
      }
    }
  }
  in_result_.index(count);
}

void Spills::add(const Microkernel& kernel, int64_t first, int64_t count, uint32_t* sums) const {
  if (in_result_.spills.empty()) return;
  const Spill* begin = in_result_.spills.data() + in_result_.starts[first];
  const Spill* end = in_result_.spills.data() + in_result_.starts[first + count];
  const int64_t pitch = kernel.pitch;
  for (int v = 0; v < kernel.vectors; ++v) {
    const Column column(const_cast<Sums*>(kernel.weights), kernel.vectors, kernel.step_count, v);
    // The last vector of a narrow panel reaches into the next pixel.
    Sums own{};
    for (int lane = 0; lane < kLanes; ++lane) own[lane] = -uint32_t(v * kLanes + lane < pitch);
    for (const Spill* spill = begin; spill < end; ++spill) {
      uint32_t* target = sums + (spill->pixel - first) * pitch + v * kLanes;
      store(target, dot(load<Sums>(target), spill->codes & own, column[spill->step]));
    }
  }
}

}  // namespace qops::QOPS_ISA::products

#endif
