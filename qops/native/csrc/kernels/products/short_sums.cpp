#include "short_sums.h"

#ifdef QOPS_SHORT_ISA

#include <cmath>

#include "fingerprint.h"

namespace qops::QOPS_SHORT_ISA {
void multiply_short_sums(const Context& context, const Args& args, int64_t weight_image_stride,
                         const ShortPlan& plan);
}

namespace qops::QOPS_ISA::products {
namespace {

constexpr int kSampleBytes = 2048;
constexpr int64_t kLeastProducts = 1 << 20;  // That repay taking the sample.
constexpr int kLeastCentre = 24;             // Codes around a lower one are expected to be small.
constexpr int kWidthFormat = 1 << 17;        // Apart from the formats of packed weights.

// Runs of `length` channels from scattered pixels, as unsigned codes. Gives their mean.
uint8_t sample(const qops_tensor& x, int length, uint8_t* target) {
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
  const uint8_t flip = sign_flip(x);
  int total = kSampleBytes / 2;
  for (int i = 0; i < kSampleBytes; ++i) total += target[i] ^= flip;
  return uint8_t(total / kSampleBytes);
}

// Whether all weights lie in -64..63. Eight-bit weights give that away in their first few bytes.
bool has_seven_bits(const Context& context, const Product& product) {
  if (!is_dense(product.weight) || product.weight_image_stride) return false;
  const uint8_t* const bytes = product.filter(0, 0);
  const uint8_t to_range = uint8_t(sign_flip(product.weight) - 64);
  const int64_t count = product.channels() * product.depth();
  const auto fit = [&](int64_t begin, int64_t end) {
    uint8_t all = 0;
    for (int64_t i = begin; i < std::min(end, count); ++i) all |= uint8_t(bytes[i] + to_range);
    return all < 0x80;
  };
  if (!fit(0, 1024)) return false;
  if (!product.is_constant || !is_cacheable(product)) return fit(1024, count);
  Context reading = context;
  reading.purpose = Purpose::kPack;
  const auto known = packed_copy(reading, product, Panels(product, 1), kWidthFormat, 1,
                                 [&](void* answer) { store(answer, fit(1024, count)); });
  return load<bool>(known.get());
}

ShortPlan plan_for(bool seven_bits, bool is_centred, uint8_t centre, int span) {
  const int largest = seven_bits ? 64 : 128;  // Of the weights' magnitudes.
  if (!is_centred) return {span, uint16_t(-INT16_MIN / largest)};
  return {span, uint16_t(INT16_MAX / (2 * largest - 1)), centre, uint8_t(largest)};
}

// In instructions for each lane and vector of channels, relative to 16-bit operands. Finding an
// outlier serves all the vectors. Loads and stores, as measured, add a half to both sides.
double cost_of(const ShortPlan& plan, int outliers, double vectors) {
  const double finding = (plan.weight_offset ? 2.5 : 0.5) / vectors;
  const double apart = (8 + 80 / vectors) * outliers / (kSampleBytes / 4);
  return (2 + 1.0 / plan.span + finding + apart + 0.5) / (4 + 0.5);
}

}  // namespace

ShortSums::ShortSums(const Context& context, const Product& product) {
  const qops_tensor& x = product.x;
  const int64_t inputs = product.weight.sizes[1], channels = product.channels() / product.groups;
  const double pixels = double(product.images() * product.height() * product.width());
  const bool is_forced = context.forced == kShortSums || context.forced == kCentredSums;
  const bool repays = context.forced == kAnyMethod && channels >= kLanes &&
                      pixels * double(product.channels() * product.depth()) >= kLeastProducts;
  if (is_wide(x) || inputs % 4 || !x.sizes[2] || !x.sizes[3] || !(repays || is_forced) ||
      !fits_byte_operands(product)) {
    return;
  }
  const int longest = inputs % 16 == 0 ? 4 : inputs % 8 == 0 ? 2 : 1;
  const bool seven_bits = has_seven_bits(context, product);
  const bool expects_centred =
      is_forced ? context.forced == kCentredSums : unsigned_zero(x) >= kLeastCentre;
  const double vectors = double(ceil_div(channels, kLanes));
  if (context.purpose != Purpose::kRun) {
    plan = plan_for(seven_bits, expects_centred == (context.purpose == Purpose::kPack), 0, longest);
    cost = cost_of(plan, 0, vectors);
    if (context.purpose == Purpose::kPack) return;
    multiply(context, product);
    plan = plan_for(seven_bits, expects_centred, 0, longest), multiply(context, product);
    plan = {}, cost = 1;
    return;
  }

  uint8_t codes[kSampleBytes];
  const uint8_t mean = sample(x, 4 * longest, codes);
  if (is_forced) cost = INFINITY;
  for (const bool is_centred : {expects_centred, !expects_centred}) {
    // The other kind needs another copy of the weights, so it has to be clearly better.
    const double handicap = is_centred == expects_centred ? 0 : is_forced ? INFINITY : 0.05;
    for (int span = longest; span; span /= 2) {
      const ShortPlan tried = plan_for(seven_bits, is_centred, mean, span);
      if (!(cost_of(tried, 0, vectors) + handicap < cost)) break;
      int outliers = 0;
      with_outlier_test(tried, [&](const auto test) {
        for (int i = 0; i < kSampleBytes; i += kVectorBytes) {
          outliers += __builtin_popcount(test(load<Bytes>(codes + i)));
        }
      });
      const double relative = cost_of(tried, outliers, vectors) + handicap;
      if (relative < cost) cost = relative, plan = tried;
    }
  }
  if (is_forced) cost = 0;
}

void ShortSums::multiply(const Context& context, const Product& product) const {
  if (!plan.span) return multiply_tiles(context, product);
  QOPS_SHORT_ISA::multiply_short_sums(context, product, product.weight_image_stride, plan);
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
