// What the GEMM and convolution kernels share. A "product" is either of the two: a GEMM is run as a
// 1×1 convolution of images one row high, whose pixels are the matrix's rows.
//
// A kernel copies a tile of the input into a padded buffer of operands, the "band" (stage.h). It
// multiplies the band by a panel of packed weights (pack.h, microkernel.h) into a block of int32
// sums, and "finishes" that block: it applies the epilogue and stores the result (result_writer.h).
//
// A "code" is a stored quantized integer, and an "operand" is a code in the form that the
// multiply-add instruction takes (dot.h). A "lane" is 32 bits of a vector, and a "word" is 16.
#pragma once

#include <algorithm>

#include "dot.h"
#include "kernels.h"

namespace qops {

// The parameters for accumulating a product in 16 bits: see short_sums.h.
struct ShortPlan {
  int span = 0;  // The microkernel steps in one 16-bit sum, or 0 for no short sums.
  // The most that the codes in one 16-bit sum may add up to, on each side of their centre.
  uint16_t most = 0;
  uint8_t centre = 0, weight_offset = 0;  // Both are 0 unless the codes are centred.
};

}  // namespace qops

namespace qops::QOPS_ISA::products {

constexpr int kPanelVectors = 4;
// The output channels in a full panel. Their 8-bit results fill exactly one vector.
constexpr int kPanel = kPanelVectors * kLanes;
// The sums in a block, which is small enough to stay in the L1 cache.
constexpr int kBlockSums = 48 * kPanel;

// The fewest multiply-adds for which waking another thread pays off.
constexpr int64_t kThreadWork = 4096 * kVectorDepth;

// How far ahead a loop that streams through memory prefetches.
constexpr int64_t kPrefetchBytes = 4096;

// The most channels in a slab of joined panels: see `Panels`.
constexpr int kWidestSlab = 96;
constexpr int kSlabSums = std::max(kBlockSums, 24 * kWidestSlab);

// A buffer for one block of int32 sums, with slack for vectors that reach past the last sum.
struct Block {
  Sums vectors[(kSlabSums + 4 * kPanel + kWidestSlab) / kLanes];

  uint32_t* sums() { return reinterpret_cast<uint32_t*>(vectors); }
};

// A kernel's arguments, seen as a convolution. Height, width and channels are those of the result
// before its pixel shuffle, and `depth` is the length of one dot product (a GEMM's K).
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

  // The bytes in one code of x. A 16-bit code is 256 × its signed high byte + its unsigned low
  // byte, and its zero point splits the same way, so each byte can be multiplied as an 8-bit code.
  int bytes() const { return bytes_of(x); }

  qops_tensor byte(int i) const { return byte_of(x, i); }

  Encoding encoding(int i) const {
    Encoding found = Encoding::of_codes(byte(i));
    return found.shift = uint16_t(8 * i), found;
  }

  // Whether the zero point of x lies within the range of its dtype.
  bool has_usual_zero() const { return uint32_t(unsigned_zero(byte(bytes() - 1))) <= 0xff; }
};

// A pixel's position. In the result, it is the position before any pixel shuffle.
struct Pixel {
  int64_t image, y, x;
};

// `width` consecutive slots (see `Panels`) from `first` on. In a block of sums, one pixel's sums
// start `pitch` after those of the pixel before.
struct Panel {
  int64_t first;
  int width, pitch;

  int vectors() const { return int(ceil_div(width, kLanes)); }
};

// Divides the output channels into panels. A "slot" is a channel's position in the order of
// computation, which differs from the channel's index only for a pixel shuffle.
//
// A "slab" is the panels whose sums go through the epilogue together. Usually that is one panel.
// With `may_join`, a narrow layer that leaves its last panel partly empty, such as one of 46
// channels, is a single slab, so that its sums lie as densely as its output pixels do.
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

  // A panel that is at most half full is not padded to kPanel sums per pixel, so that the epilogue
  // handles several of its pixels at once.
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

  // A pixel shuffle by r turns each pixel into r² pixels, its "phases". If the result is
  // channels-last, slots go phase by phase to follow its memory order. Otherwise `phases` is 1.
  int64_t phases() const { return phases_; }
  int64_t channel(int64_t slot) const {
    return phases_ == 1 ? slot : slot % shuffled_channels_ * phases_ + slot / shuffled_channels_;
  }

 private:
  int64_t group_width_, per_group_, count_, shuffled_channels_, phases_;
  int pitch_multiple_;
  bool are_joined_;
};

// Reads `count` elements of a per-channel vector from `first` on. This equals calling `element` for
// each, but tests the dtype outside the loop.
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

// Whether the zero points allow byte operands: the weights must be symmetric, and the zero point of
// x within its dtype. If not, the call falls back to QOPS_BASE_ISA, which has word operands.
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

// Picks and runs a GEMM kernel. The window must be 1×1, and the images one row high.
void multiply_matrices(const Context& context, const Product& product);

// The general kernel, an implicit GEMM. Only the build with short sums takes a `plan`.
void multiply_tiles(const Context& context, const Product& product, const ShortPlan& plan = {});

// Does nothing and returns false unless Winograd's method applies, is exact and saves time.
// `direct_cost` is the time of the alternative, relative to `multiply_tiles` without short sums.
bool multiply_winograd(const Context& context, const Product& product, double direct_cost);

// Depthwise convolution: one input channel for each output channel, and no pixel shuffle.
void multiply_depthwise(const Context& context, const Product& product);

// The kernel for GEMMs with K and N so small that several rows fit one vector.
bool has_short_rows(const Product& product);
void multiply_short_rows(const Context& context, const Product& product);

// The kernels for GEMMs with N = 1, and with M ≤ kFewRows. Both take any zero points on every ISA.
void multiply_one_column(const Context& context, const Product& product);
void multiply_few_rows(const Context& context, const Product& product);
constexpr int kFewRows = 3;

}  // namespace qops::QOPS_ISA::products
