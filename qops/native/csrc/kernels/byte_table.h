// Any function of one byte, applied a vector at a time.
#pragma once

#include <array>

#include "fixed_point.h"

namespace qops::QOPS_ISA {

inline constexpr auto kEveryByte = [] {
  std::array<uint8_t, 256> bytes{};
  for (int i = 0; i < 256; ++i) bytes[i] = uint8_t(i);
  return bytes;
}();

class ByteTable {
 public:
  // `results` is indexed by the stored byte. If they are `x` requantized to `out` with this slope,
  // and a cheaper form turns out to give all 256 of them, it is used instead.
  void assign(const uint8_t (&results)[256], const qops_tensor& x, const qops_tensor& out,
              double slope);

  bool is_identity() const { return is_identity_; }

  // Touches a whole vector even if `count` is smaller. The two rows must not overlap.
  void operator()(int64_t count, const uint8_t* source, uint8_t* target) const;

 private:
  // Each code is nudged by a fraction that depends on its low four bits. That makes up for the
  // short multiplier, and sends most ties the way that eager does.
  struct Line {
    FixedPoint fixed;
    uint8_t nudges[16];
    uint8_t flip_in, flip_out;
    int8_t low, high;
  };

  bool fit_line(const qops_tensor& x, const qops_tensor& out, double slope);
  void apply_line(int64_t count, const uint8_t* source, uint8_t* target) const;
  void apply_table(int64_t count, const uint8_t* source, uint8_t* target) const;

  alignas(64) uint8_t results_[256];
  [[maybe_unused]] Line line_;
  bool is_identity_ = false, is_line_ = false;
};

}  // namespace qops::QOPS_ISA
