#include "short_sums.h"

#ifdef QOPS_SHORT_ISA

namespace qops::QOPS_SHORT_ISA {
void multiply_short_sums(const Context& context, const Args& args, int64_t weight_image_stride,
                         int span);
}

namespace qops::QOPS_ISA::products {
namespace {

constexpr int kSampleBytes = 2048;
constexpr int64_t kLeastProducts = 1 << 20;  // That repay taking the sample.

// Runs of `length` channels from scattered pixels, as unsigned codes.
void sample(const qops_tensor& x, int length, uint8_t* target) {
  uint64_t state = 0;
  const auto below = [&](int64_t limit) {
    state = state * 0x5851f42d4c957f2d + 1;
    return int64_t(__uint128_t{state} * uint64_t(limit) >> 64);
  };
  const int64_t runs = x.sizes[1] / length, stride = x.strides[1];
  for (uint8_t* run = target; run < target + kSampleBytes; run += length) {
    const uint8_t* first =
        address(x, below(x.sizes[0]), below(runs) * length, below(x.sizes[2]), below(x.sizes[3]));
    for (int i = 0; i < length; i += 4) {
      if (stride == 1) std::memcpy(run + i, first + i, 4);
      for (int j = i; stride != 1 && j < i + 4; ++j) run[j] = first[j * stride];
    }
  }
}

}  // namespace

ShortSums::ShortSums(const Context& context, const Product& product) {
  const qops_tensor& x = product.x;
  const int64_t inputs = product.weight.sizes[1], channels = product.channels() / product.groups;
  const double pixels = double(product.images() * product.height() * product.width());
  if (inputs % 4 || channels < kLanes || !x.sizes[2] || !x.sizes[3] ||
      pixels * double(product.channels() * product.depth()) < kLeastProducts ||
      !fits_byte_operands(product)) {
    return;
  }
  const int longest = inputs % 16 == 0 ? 4 : inputs % 8 == 0 ? 2 : 1;
  uint8_t codes[kSampleBytes];
  if (context.purpose == Purpose::kRun) {
    sample(x, 4 * longest, codes);
  } else {
    // Codes lie near their zero point, so a low one promises small codes.
    const bool small = (unsigned_zero(x) < 64) == (context.purpose == Purpose::kPack);
    std::memset(codes, (small ? 0 : 0xff) ^ sign_flip(x), kSampleBytes);
  }

  // In instructions for each lane and vector of channels. Finding a spill serves all the vectors.
  const double spill_cost = 6 + 60 / double(ceil_div(channels, kLanes));
  for (int tried = 1; tried <= longest; tried *= 2) {
    int spills = 0;
    for (int i = 0; i < kSampleBytes; i += kVectorBytes) {
      spills += __builtin_popcount(crowded_lanes(load<Bytes>(codes + i) ^ sign_flip(x), tried));
    }
    const double instructions = 2 + 1.0 / tried + spill_cost * spills / (kSampleBytes / 4);
    // Loads and stores, as measured, add about one to both sides.
    const double relative = (instructions + 1) / (4 + 1);
    if (relative < cost) cost = relative, span = tried;
  }
}

void ShortSums::multiply(const Context& context, const Product& product) const {
  if (!span) return multiply_tiles(context, product);
  QOPS_SHORT_ISA::multiply_short_sums(context, product, product.weight_image_stride, span);
}

}  // namespace qops::QOPS_ISA::products

#else

namespace qops::QOPS_ISA::products {

ShortSums::ShortSums(const Context&, const Product&) {}

void ShortSums::multiply(const Context& context, const Product& product) const {
  multiply_tiles(context, product);
}

}  // namespace qops::QOPS_ISA::products

#endif
