#include "blob.h"

#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace qops::delegate {

namespace {

constexpr auto kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t i = 0; i < 256; ++i) {
    table[i] = i;
    for (int bit = 0; bit < 8; ++bit) table[i] = (table[i] >> 1) ^ (table[i] & 1 ? 0xEDB88320 : 0);
  }
  return table;
}();

template <typename... Index>
constexpr unsigned set(Index... members) {
  return (0u | ... | (1u << members));
}

constexpr unsigned kCodes = set(QOPS_INT8, QOPS_UINT8);
constexpr unsigned kFloat = set(QOPS_FLOAT32);
constexpr unsigned kDtypes[kSlots] = {
    kCodes | kFloat,
    kCodes,
    set(QOPS_FLOAT32, QOPS_FLOAT64),
    kCodes | set(QOPS_INT16, QOPS_INT32, QOPS_INT64),
    kFloat,
    kFloat,
    kCodes | kFloat,
    kCodes | kFloat,
};

struct Signature {
  unsigned required, optional;
};
constexpr Signature kShuffle{set(kX, kOut), 0};
constexpr Signature kProduct{set(kX, kWeight, kOut),
                             set(kWeightScale, kWeightZeroPoint, kBias, kSlope, kResidual)};
constexpr Signature kSignatures[kOpCount] = {
    kShuffle, kShuffle, {set(kX, kOut), set(kSlope, kResidual)}, kProduct, kProduct};

Fault require(bool condition, const char* subject, const char* problem) {
  return condition ? Fault{} : Fault{Fault::kBadBlob, subject, problem};
}

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

bool is_code(int32_t value, int32_t dtype) {
  return dtype == QOPS_INT8 ? within(value, -128, 127) : within(value, 0, 255);
}

Fault check_constant(const Blob& blob, const TensorRecord& tensor, const char* name) {
  int64_t bytes = element_size(tensor.dtype);
  for (int dim = 0; dim < tensor.rank; ++dim) {
    QOPS_TRY(require(tensor.sizes[dim] >= 0, name, "is a constant with a dynamic size"));
    QOPS_TRY(require(!__builtin_mul_overflow(bytes, tensor.sizes[dim], &bytes), name, "is huge"));
  }
  return require(tensor.offset >= sizeof(Blob) && tensor.offset % 16 == 0 &&
                     bytes <= int64_t{blob.length} - tensor.offset,
                 name, "lies outside the blob's data");
}

Fault check_tensor(const Blob& blob, int slot) {
  const TensorRecord& tensor = blob.tensors[slot];
  const auto [required, optional] = kSignatures[blob.op];
  const char* name = kSlotNames[slot];
  if (!tensor.present()) return require(!(required & set(slot)), name, "is missing");
  QOPS_TRY(require((required | optional) & set(slot), name, "does not belong to this op"));
  QOPS_TRY(require(within(tensor.dtype, 0, QOPS_INT64) && kDtypes[slot] & set(tensor.dtype), name,
                   "has an unsupported dtype"));
  QOPS_TRY(require(tensor.rank <= kMaxRank, name, "has too many dimensions"));
  unsigned seen = 0;
  for (int i = 0; i < tensor.rank; ++i) {
    QOPS_TRY(require(tensor.sizes[i] >= -1, name, "has a negative size"));
    if (tensor.dim_order[i] < tensor.rank) seen |= set(tensor.dim_order[i]);
  }
  QOPS_TRY(require(seen == set(tensor.rank) - 1, name, "has a dim order that is no permutation"));
  if (kCodes & set(tensor.dtype)) {
    QOPS_TRY(require(FLT_MIN <= tensor.scale && tensor.scale <= FLT_MAX, name, "has a bad scale"));
    QOPS_TRY(require(is_code(tensor.zero_point, tensor.dtype), name, "has a bad zero point"));
  } else {
    QOPS_TRY(require(tensor.scale == 1 && tensor.zero_point == 0, name,
                     "holds no codes but has a scale or a zero point"));
  }
  // The result is the last argument, and no input may be the result.
  const int last = blob.arguments - 1;
  QOPS_TRY(require(slot == kOut ? tensor.argument == last : within(tensor.argument, -1, last - 1),
                   name, "names the wrong argument"));
  if (tensor.offset == 0) return {};
  QOPS_TRY(require(tensor.argument == -1, name, "is both an argument and a constant"));
  return check_constant(blob, tensor, name);
}

Fault check_result(const Blob& blob) {
  const int32_t dtype = blob.tensors[kOut].dtype;
  QOPS_TRY(require(dtype == QOPS_FLOAT32 ? blob.qmin == 0 && blob.qmax == 0
                                         : is_code(blob.qmin, dtype) && is_code(blob.qmax, dtype) &&
                                               blob.qmin <= blob.qmax,
                   "qmin..qmax", "does not fit out's dtype"));
  QOPS_TRY(require(within(blob.activation, 0, QOPS_TANH), "activation", "is unknown"));
  QOPS_TRY(require(std::isfinite(blob.gain), "gain", "is not finite"));
  QOPS_TRY(require(blob.activation != QOPS_HARDTANH || blob.alpha <= blob.beta, "hardtanh",
                   "needs alpha <= beta"));
  return require(blob.tensors[kSlope].present() == (blob.activation == QOPS_PRELU), "slope",
                 "must be given for prelu, and only for prelu");
}

Fault check_window(const Blob& blob) {
  // The kernels do a window's arithmetic in 32 bits.
  constexpr int32_t kLimit = (1 << 20) - 1;
  for (int32_t value : {blob.factor, blob.groups, blob.stride[0], blob.stride[1], blob.dilation[0],
                        blob.dilation[1]}) {
    QOPS_TRY(
        require(within(value, 1, kLimit), "factor, groups, stride or dilation", "is out of range"));
  }
  for (int32_t side : blob.padding) {
    QOPS_TRY(require(within(side, 0, kLimit), "padding", "is out of range"));
  }
  return {};
}

Fault check_resize(const Blob& blob) {
  QOPS_TRY(require(within(blob.mode, 0, QOPS_BILINEAR), "mode", "is unknown"));
  QOPS_TRY(require(within(blob.align_corners, 0, blob.mode == QOPS_BILINEAR), "align_corners",
                   "does not apply to this mode"));
  for (int axis = 0; axis < 2; ++axis) {
    const double factor = blob.scale_factors[axis];
    const int given = (blob.size[axis] != 0) + (blob.size_arguments[axis] != -1) + (factor != 0);
    QOPS_TRY(require(given == 1 && blob.size[axis] >= 0 && factor >= 0 && factor <= INT32_MAX &&
                         within(blob.size_arguments[axis], -1, blob.arguments - 2),
                     "upsample", "needs one size or one scale factor for each axis"));
  }
  return {};
}

}  // namespace

uint32_t checksum(const uint8_t* bytes, size_t length) {
  uint32_t crc = ~0u;
  for (size_t i = offsetof(Blob, length); i < length; ++i) {
    crc = (crc >> 8) ^ kCrcTable[(crc ^ bytes[i]) & 0xFF];
  }
  return ~crc;
}

Fault read_blob(const uint8_t* bytes, size_t length, Blob& blob) {
  // The version comes before any other check, since another one may have another header.
  constexpr size_t kPrefix = offsetof(Blob, checksum);
  QOPS_TRY(require(length >= kPrefix, "the blob", "is truncated"));
  std::memcpy(&blob, bytes, kPrefix);
  QOPS_TRY(require(!std::memcmp(blob.magic, "QOPS", 4) && blob.version, "the blob", "is not ours"));
  if (blob.version > kVersion) {
    return {Fault::kNewerBlob, "the blob", "has a newer version; update the qops runtime"};
  }
  QOPS_TRY(require(length >= sizeof(Blob), "the blob", "is truncated"));
  std::memcpy(&blob, bytes, sizeof(Blob));
  QOPS_TRY(require(length >= blob.length, "the blob", "is truncated"));
  QOPS_TRY(require(length == blob.length && blob.checksum == checksum(bytes, length), "the blob",
                   "is corrupted"));

  QOPS_TRY(require(within(blob.op, 0, kOpCount - 1), "the op", "is unknown"));
  QOPS_TRY(require(within(blob.arguments, 1, kMaxArguments), "the op", "has too many arguments"));
  for (int slot = 0; slot < kSlots; ++slot) QOPS_TRY(check_tensor(blob, slot));
  QOPS_TRY(check_result(blob));
  if (blob.op == kUpsample) return check_resize(blob);
  QOPS_TRY(require(blob.tensors[kX].dtype != QOPS_FLOAT32, "x", "must be int8 or uint8"));
  return check_window(blob);
}

}  // namespace qops::delegate
