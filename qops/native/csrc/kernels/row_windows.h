// Permuting a result's rows as they are stored, to split an image into (shifted) attention windows
// or to join them again. qops/spec/windows.py defines the order, and the names a, b, c and d.
#pragma once

#include <algorithm>

#include "tensor.h"

namespace qops::QOPS_ISA {

// Yields the destination of each row, from row `first` on. Consecutive rows mostly stay
// consecutive, so the divisions are done only once for each such run.
class Destinations {
 public:
  Destinations(const Args& args, int64_t first) : windows_(args.windows), row_(first) {}

  int64_t next() {
    if (!windows_[0]) return row_++;
    if (!left_) find();
    --left_, ++row_;
    return place_++;
  }

 private:
  // Computes the destination of `row_`, and the length of the consecutive run that starts there.
  void find() {
    const int64_t a = windows_[0], b = windows_[1], c = windows_[2], d = windows_[3];
    const int64_t line = row_ / (c * d), column = row_ % (c * d);
    const int64_t y = (line + windows_[4] + a * b) % (a * b);
    const int64_t x = (column + windows_[5] + c * d) % (c * d);
    const int64_t down = (y / b * c + x / d + windows_[6] + a * c) % (a * c);
    const int64_t across = (y % b * d + x % d + windows_[7] + b * d) % (b * d);
    place_ = (line / (a * b) * a * c + down) * b * d + across;
    left_ = std::min({c * d - column, d - x % d, b * d - across});
  }

  const int64_t* windows_;
  int64_t row_, place_ = 0, left_ = 0;
};

}  // namespace qops::QOPS_ISA
