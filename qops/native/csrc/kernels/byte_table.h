// Any function of one byte, applied a vector at a time.
#pragma once

#include <array>

#include "fixed_point.h"

namespace qops::QOPS_ISA {

// The bytes 0 to 255 in order, which is the identity table.
inline constexpr auto kEveryByte = [] {
  std::array<uint8_t, 256> bytes{};
  for (int i = 0; i < 256; ++i) bytes[i] = uint8_t(i);
  return bytes;
}();

class ByteTable {
 public:
  // Sets the table, which is indexed by the stored byte. If `slope` is positive, this also tries a
  // faster linear formula that requantizes `x` to `out` with that slope, and uses the formula if it
  // reproduces all 256 results.
  void assign(const uint8_t (&results)[256], const qops_tensor& x, const qops_tensor& out,
              double slope);

  bool is_identity() const { return is_identity_; }

  // Touches a whole vector even if `count` is smaller. The two rows must not overlap.
  void operator()(int64_t count, const uint8_t* source, uint8_t* target) const;

 private:
  // The linear formula, in fixed point. Before it is scaled, each code gets a small correction (a
  // nudge, in 256ths) that depends on its low four bits. The nudges make up for the multiplier
  // having only 16 bits, and round most ties the way that eager PyTorch does.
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
