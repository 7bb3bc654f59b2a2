// The shape functions of qops/ops, for a runtime that has no Python.
#include <algorithm>

#include "layer.h"

namespace qops::delegate {

namespace {

// 32,768 products of 255 × 255 still fit int32.
constexpr int64_t kMaxReduction = 32768;

void copy_shape(const Value& from, Value& to) {
  to.rank = from.rank;
  std::copy_n(from.sizes, kMaxRank, to.sizes);
}

Fault check_image(const Value& image, const char* name) {
  return expect(image.rank == 4 && image.sizes[2] && image.sizes[3], name,
                "must have 4 dimensions, a height and a width");
}

Fault shuffled(const Blob& blob, const Value& x, Value& out) {
  QOPS_TRY(expect(x.rank >= 3, "x", "must have at least 3 dimensions"));
  copy_shape(x, out);
  const int64_t r = blob.factor;
  int64_t *chw = out.sizes + out.rank - 3, channels = chw[0], height = chw[1], width = chw[2];
  if (blob.op == kPixelShuffle) {
    QOPS_TRY(expect(channels % (r * r) == 0, "factor", "squared must divide the channels of x"));
    chw[0] = channels / (r * r), chw[1] = height * r, chw[2] = width * r;
    return {};
  }
  QOPS_TRY(expect(height % r == 0 && width % r == 0, "factor", "must divide the size of x"));
  chw[1] = height / r, chw[2] = width / r;
  return expect(!__builtin_mul_overflow(channels, r * r, &chw[0]), "the result", "is too large");
}

Fault resized(const Blob& blob, const Operands& operands, Value& out) {
  QOPS_TRY(check_image(operands[kX], "x"));
  copy_shape(operands[kX], out);
  for (int axis = 0; axis < 2; ++axis) {
    int64_t& size = out.sizes[2 + axis];
    const double factor = blob.scale_factors[axis];
    size = factor ? int64_t(double(size) * factor) : operands.size[axis];
    QOPS_TRY(expect(size > 0, "size", "must be positive"));
  }
  return {};
}

Fault check_reduction(int64_t length) {
  return expect(length > 0 && length <= kMaxReduction, "weight", "must sum 1 to 32768 products");
}

Fault multiplied(const Value& x, const Value& weight, Value& out) {
  QOPS_TRY(expect(weight.rank >= 2 && x.rank >= std::min(weight.rank - 1, 2), "x and weight",
                  "have too few dimensions"));
  QOPS_TRY(expect(x.sizes[x.rank - 1] == weight.sizes[weight.rank - 1], "x and weight",
                  "must agree in their last dimension"));
  QOPS_TRY(check_reduction(x.sizes[x.rank - 1]));
  out.rank = weight.rank == 2 ? x.rank : std::max(x.rank, weight.rank);
  out.sizes[out.rank - 1] = weight.sizes[weight.rank - 2];
  for (int back = 2; back <= out.rank; ++back) {
    const int64_t ours = back <= x.rank ? x.sizes[x.rank - back] : 1;
    const int64_t theirs = back > 2 && back <= weight.rank ? weight.sizes[weight.rank - back] : 1;
    QOPS_TRY(expect(ours == theirs || ours == 1 || theirs == 1, "x and weight",
                    "have batches that do not broadcast"));
    out.sizes[out.rank - back] = ours == 1 ? theirs : ours;
  }
  return {};
}

Fault convolved(const Blob& blob, const Value& x, const Value& weight, Value& out) {
  QOPS_TRY(check_image(x, "x"));
  QOPS_TRY(check_image(weight, "weight"));
  const int64_t channels = weight.sizes[0], r = blob.factor;
  QOPS_TRY(expect(x.sizes[1] == weight.sizes[1] * blob.groups && channels % blob.groups == 0,
                  "weight", "does not fit the channels of x"));
  QOPS_TRY(expect(channels % (r * r) == 0, "factor", "squared must divide the output channels"));
  QOPS_TRY(check_reduction(weight.sizes[1] * weight.sizes[2] * weight.sizes[3]));
  copy_shape(x, out);
  out.sizes[1] = channels / (r * r);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t padded = x.sizes[2 + axis] + blob.padding[axis] + blob.padding[2 + axis];
    const int64_t room = padded - blob.dilation[axis] * (weight.sizes[2 + axis] - 1) - 1;
    QOPS_TRY(expect(room >= 0, "x", "is smaller than weight's window"));
    out.sizes[2 + axis] = (room / blob.stride[axis] + 1) * r;
  }
  return {};
}

Fault check_channels(const Operands& operands, int64_t channels, const Value& out) {
  for (Slot slot : {kWeightScale, kWeightZeroPoint, kBias, kSlope}) {
    const Value& vector = operands[slot];
    const bool single = std::count(vector.sizes, vector.sizes + vector.rank, 1) == vector.rank;
    QOPS_TRY(expect(vector.kind == Value::kOther || (single && slot != kBias) ||
                        (vector.rank == 1 && vector.sizes[0] == channels),
                    kSlotNames[slot], "must have one element for each channel"));
  }
  const Value& residual = operands[kResidual];
  for (int back = 1; back <= residual.rank; ++back) {
    const int64_t size = residual.sizes[residual.rank - back];
    QOPS_TRY(expect(back <= out.rank && (size == 1 || size == out.sizes[out.rank - back]),
                    "residual", "does not broadcast to the result"));
  }
  return {};
}

}  // namespace

Fault derive_result(const Blob& blob, const Operands& operands, Value& out) {
  const Value &x = operands[kX], &weight = operands[kWeight];
  switch (blob.op) {
    case kUpsample:
      QOPS_TRY(resized(blob, operands, out));
      return check_channels(operands, out.sizes[1], out);
    case kGemm:
      QOPS_TRY(multiplied(x, weight, out));
      return check_channels(operands, out.sizes[out.rank - 1], out);
    case kConv2d:
      QOPS_TRY(convolved(blob, x, weight, out));
      return check_channels(operands, weight.sizes[0], out);
    default:
      return shuffled(blob, x, out);
  }
}

}  // namespace qops::delegate
