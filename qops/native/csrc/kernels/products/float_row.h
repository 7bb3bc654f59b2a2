// Reading a row of floats a vector at a time, and finding its range.
#pragma once

#include <cmath>

#include "dot.h"

namespace qops::QOPS_ISA::products {

struct FloatRow {
  const float* data;
  int64_t length, stride = 1;

  // Calls `visit(i, values)` for each vector. Lanes past the end are 0.
  template <typename Visit>
  QOPS_INLINE void each(const Visit& visit) const {
    int64_t i = 0;
    for (; stride == 1 && i + kLanes <= length; i += kLanes) visit(i, load<Floats>(data + i));
    for (; i < length; i += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, length - i);
      Floats values{};
      if (stride == 1) {
        values = Floats(load_first(reinterpret_cast<const uint8_t*>(data + i), 4 * count));
      } else {
        for (int lane = 0; lane < count; ++lane) values[lane] = data[(i + lane) * stride];
      }
      visit(i, values);
    }
  }
};

// The minimum and maximum of the rows that were added, widened to include 0.
//
// Floats are compared by their bits, which propagates NaN. Positive floats rise with their bits as
// signed integers, and negative ones grow in magnitude with their bits as unsigned integers. NaN is
// above infinity in both orders, so an integer maximum keeps it.
class Range {
 public:
  QOPS_INLINE void add(FloatRow row) {
    row.each([&](int64_t, Floats values) { add(Ints(values), Sums(values)); });
  }
  void add(const Range& other) { add(other.high_, other.low_); }

  float low() const { return extreme(low_); }
  float high() const { return extreme(high_); }

  // The larger magnitude of `low` and `high`, or NaN unless both are finite.
  float reach() const {
    const float below = -low(), above = high();
    return std::isfinite(below) && std::isfinite(above) ? std::max(below, above) : NAN;
  }

 private:
  QOPS_INLINE void add(Ints high, Sums low) {
    high_ = high > high_ ? high : high_;
    low_ = low > low_ ? low : low_;
  }

  template <typename Vector>
  static float extreme(Vector bits) {
    auto most = bits[0];
    for (int lane = 1; lane < kLanes; ++lane) most = bits[lane] > most ? bits[lane] : most;
    return load<float>(&most);
  }

  Ints high_{};
  Sums low_ = Sums(splat(-0.0f));
};

}  // namespace qops::QOPS_ISA::products
