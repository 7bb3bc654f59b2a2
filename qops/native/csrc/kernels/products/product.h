// What the GEMM and the convolution share. A GEMM is a 1×1 convolution of images one row high.
//
// Each kernel stages a tile of the input as operands (stage.h), multiplies it by a panel of packed
// weights (pack.h, microkernel.h) into a block of int32 sums, and finishes that block
// (result_writer.h).
#pragma once

#include <algorithm>

#include "dot.h"
#include "kernels.h"

namespace qops {

// How a product is summed in 16 bits: see short_sums.h.
struct ShortPlan {
  int span = 0;       // The steps in one sum, or 0 for no short sums.
  uint16_t most = 0;  // That the codes in one sum may add up to, on each side of their centre.
  uint8_t centre = 0, weight_offset = 0;  // Both are 0 unless the codes are centred.
};

}  // namespace qops

namespace qops::QOPS_ISA::products {

constexpr int kPanelVectors = 4;
constexpr int kPanel = kPanelVectors * kLanes;  // Channels, whose codes fill one vector.
constexpr int kBlockSums = 48 * kPanel;         // Small enough to stay in the first-level cache.

// The multiply-adds that repay waking another thread.
constexpr int64_t kThreadWork = 4096 * kVectorDepth;

// How far ahead a loop that streams through memory prefetches.
constexpr int64_t kPrefetchBytes = 4096;

// The most channels that are finished together: see `Panels`.
constexpr int kWidestSlab = 96;
constexpr int kSlabSums = std::max(kBlockSums, 24 * kWidestSlab);

// With room for vectors that reach past the last sum.
struct Block {
  Sums vectors[(kSlabSums + 4 * kPanel + kWidestSlab) / kLanes];

  uint32_t* sums() { return reinterpret_cast<uint32_t*>(vectors); }
};

struct Product : Args {
  int64_t weight_image_stride;  // Not 0 when each image has weights of its own.

  int64_t images() const { return out.sizes[0]; }
  int64_t height() const { return out.sizes[2] / shuffle; }
  int64_t width() const { return out.sizes[3] / shuffle; }
  int64_t channels() const { return weight.sizes[0]; }
  int64_t depth() const { return weight.sizes[1] * weight.sizes[2] * weight.sizes[3]; }

  const uint8_t* filter(int64_t image, int64_t channel) const {
    return address(weight, channel, 0, 0) + image * weight_image_stride;
  }

  // A 16-bit code is 256 × its high byte + its low byte, and so is its zero point.
  int bytes() const { return is_wide(x) ? 2 : 1; }

  // The dtype and the zero point of one of those, from the lowest.
  qops_tensor byte(int i) const {
    if (!is_wide(x)) return x;
    qops_tensor part = x;
    part.dtype = i ? QOPS_INT8 : QOPS_UINT8;
    part.zero_point = {nullptr, 0, double(i ? zero_point(x) >> 8 : zero_point(x) & 0xff)};
    return part;
  }

  Encoding encoding(int i) const {
    Encoding found = Encoding::of_codes(byte(i));
    return found.shift = uint16_t(8 * i), found;
  }

  bool has_usual_zero() const { return uint32_t(unsigned_zero(byte(bytes() - 1))) <= 0xff; }
};

// A pixel of the result before its shuffle.
struct Pixel {
  int64_t image, y, x;
};

// Consecutive slots, whose sums for one pixel lie `pitch` after those of the pixel before.
struct Panel {
  int64_t first;
  int width, pitch;

  int vectors() const { return int(ceil_div(width, kLanes)); }
};

// The order in which output channels are computed, as slots, and its division into panels.
//
// A slab is the panels whose sums are finished together. It is one panel, but for a layer such as
// one of 46 channels: there it is all of them, so that its sums lie as densely as its pixels do.
class Panels {
 public:
  // No panel crosses from one of the `groups` to the next.
  Panels(const Product& product, int64_t groups, bool may_join = false, int pitch_multiple = 1)
      : group_width_(product.channels() / groups),
        per_group_(ceil_div(group_width_, kPanel)),
        count_(groups * per_group_),
        shuffled_channels_(product.out.sizes[1]),
        phases_(product.groups == 1 && product.out.strides[1] == 1 && shuffled_channels_ > 1
                    ? product.shuffle * product.shuffle
                    : 1),
        pitch_multiple_(pitch_multiple),
        are_joined_(may_join && groups == 1 && group_width_ > kPanel / 2 && group_width_ % kPanel &&
                    group_width_ <= kWidestSlab) {}

  int64_t count() const { return count_; }
  int64_t per_group() const { return per_group_; }

  // Narrow panels are dense, so that several pixels are finished as one.
  Panel operator[](int64_t index) const {
    const int64_t start = index % per_group_ * kPanel;
    const int width = int(std::min<int64_t>(kPanel, group_width_ - start));
    const int own = width > kPanel / 2 ? kPanel : int(round_up(width, pitch_multiple_));
    return {index / per_group_ * group_width_ + start, width,
            are_joined_ ? int(group_width_) : own};
  }

  int64_t slabs() const { return are_joined_ ? 1 : count_; }
  int per_slab() const { return are_joined_ ? int(count_) : 1; }
  Panel slab(int64_t index) const {
    return are_joined_ ? Panel{0, int(group_width_), int(group_width_)} : (*this)[index];
  }

  // For a shuffle into channels-last, slots follow the order of the result's memory.
  int64_t phases() const { return phases_; }
  int64_t channel(int64_t slot) const {
    return phases_ == 1 ? slot : slot % shuffled_channels_ * phases_ + slot / shuffled_channels_;
  }

 private:
  int64_t group_width_, per_group_, count_, shuffled_channels_, phases_;
  int pitch_multiple_;
  bool are_joined_;
};

// Elements `first..first + count` of a vector. It is `element`, with the dtype out of the loop.
template <typename T>
void read_elements(const qops_vector& vector, int64_t first, int count, T* target) {
  const auto read = [&](auto* data) {
    for (int i = 0; i < count; ++i) target[i] = T(data[first + i]);
  };
  if (!vector.data || vector.stride == 0) {
    std::fill_n(target, count, T(element(vector)));
  } else if (vector.stride == 1 && vector.dtype == QOPS_FLOAT32) {
    read(static_cast<const float*>(vector.data));
  } else if (vector.stride == 1 && vector.dtype == QOPS_FLOAT64) {
    read(static_cast<const double*>(vector.data));
  } else if (vector.stride == 1 && vector.dtype == QOPS_INT32) {
    read(static_cast<const int32_t*>(vector.data));
  } else if (vector.stride == 1 && vector.dtype == QOPS_INT64) {
    read(static_cast<const int64_t*>(vector.data));
  } else {
    for (int i = 0; i < count; ++i) target[i] = T(element(vector, first + i));
  }
}

// Whether the zero points allow byte operands. If not, the base copy takes the call.
inline bool fits_byte_operands(const Product& product) {
  const qops_tensor& weight = product.weight;
  const float middle = float(0x80 - sign_flip(weight));
  const int64_t count = weight.zero_point.stride ? product.channels() : 1;
  int others = 0;
  for (int64_t first = 0; first < count; first += kPanel) {
    float zeros[kPanel];
    const int width = int(std::min<int64_t>(kPanel, count - first));
    read_elements(weight.zero_point, first, width, zeros);
    for (int i = 0; i < width; ++i) others |= zeros[i] != middle;
  }
  return !others && product.has_usual_zero();
}

// A product whose window is one pixel, and whose images are one row high.
void multiply_matrices(const Context& context, const Product& product);

// Any product. `plan` is for the copy with short sums.
void multiply_tiles(const Context& context, const Product& product, const ShortPlan& plan = {});

// Does nothing and returns false unless Winograd's method applies, is exact and saves time. The
// other way would take `direct_cost` times as long as `multiply_tiles`.
bool multiply_winograd(const Context& context, const Product& product, double direct_cost);

// One input channel to each output channel, and no shuffle.
void multiply_depthwise(const Context& context, const Product& product);

// GEMMs whose rows of x and of sums are both shorter than a vector.
bool has_short_rows(const Product& product);
void multiply_short_rows(const Context& context, const Product& product);

// GEMMs of one column, and of a few rows. Both take any zero points on every ISA.
void multiply_one_column(const Context& context, const Product& product);
void multiply_few_rows(const Context& context, const Product& product);
constexpr int kFewRows = 3;

}  // namespace qops::QOPS_ISA::products
