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
// The fewest multiply-adds for which sampling the codes pays off.
constexpr int64_t kLeastProducts = 1 << 20;
// Codes whose unsigned zero point is at least this are expected to need centring.
constexpr int kLeastCentre = 24;
// The cache format under which `has_seven_bits` keeps its answer. No packed weights use it.
constexpr int kWidthFormat = 1 << 17;

// Fills `target` with kSampleBytes unsigned codes, in runs of `length` channels from pseudo-random
// pixels, and returns their mean.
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

// Whether all weights lie in -64..63. Eight-bit weights almost always fail within the first few
// bytes, so those are checked first. For constant weights, the result of the full scan is cached.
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

// Estimates a plan's time relative to 16-bit operands, given the outliers in the sample. It counts
// instructions per step and vector of channels, so the cost of finding outliers is divided among
// the `vectors`. Loads and stores, as measured, add half an instruction to both sides.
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
  // Before the first run there are no codes to sample. kPack plans for the expected kind of short
  // sums. kReserve reserves memory for both kinds, and leaves the plain kernel to the caller.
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
    // The unexpected kind needs another packed copy of the weights, so it must be clearly faster.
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
