// The blob of one fused op, as docs/executorch.md defines it and partition/blob.py writes it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "qops.h"

namespace qops::delegate {

constexpr uint32_t kVersion = 1;
constexpr int kMaxRank = 6;
constexpr int kMaxArguments = 24;

enum Op : int32_t { kPixelShuffle, kPixelUnshuffle, kUpsample, kGemm, kConv2d, kOpCount };

enum Slot { kX, kWeight, kWeightScale, kWeightZeroPoint, kBias, kSlope, kResidual, kOut, kSlots };

constexpr const char* kSlotNames[kSlots] = {
    "x", "weight", "weight's scale", "weight's zero point", "bias", "slope", "residual", "out"};

// Reads as "`subject` `problem`". Both are literals, so a failure allocates nothing.
struct [[nodiscard]] Fault {
  enum Kind { kNone, kBadBlob, kNewerBlob, kBadArgument, kOutOfMemory } kind = kNone;
  const char* subject = "";
  const char* problem = "";

  explicit operator bool() const { return kind != kNone; }
};

#define QOPS_TRY(expression) \
  if (const ::qops::delegate::Fault fault = (expression)) return fault

struct TensorRecord {
  double scale;
  int32_t zero_point;
  int32_t dtype;
  int32_t argument;         // -1 unless the caller passes it.
  uint32_t offset;          // 0 unless the blob holds it.
  int32_t sizes[kMaxRank];  // -1 where dynamic.
  uint8_t rank;
  uint8_t dim_order[kMaxRank];
  uint8_t reserved;

  bool present() const { return argument >= 0 || offset != 0; }
};

struct Blob {
  char magic[4];
  uint32_t version;
  uint32_t checksum;  // CRC-32 of all that follows it.
  uint32_t length;
  int32_t op, arguments;
  int32_t qmin, qmax;
  int32_t activation;
  float gain, alpha, beta;
  int32_t factor, groups, stride[2], padding[4], dilation[2];
  int32_t mode, align_corners, size[2], size_arguments[2];
  double scale_factors[2];
  TensorRecord tensors[kSlots];
};

static_assert(sizeof(Blob) == 576 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
// Released blobs hold these numbers, so they outlive any change to qops.h.
static_assert(QOPS_FLOAT32 == 2 && QOPS_INT64 == 6 && QOPS_PRELU == 4 && QOPS_TANH == 11 &&
              QOPS_BILINEAR == 2);

constexpr int element_size(int32_t dtype) {
  constexpr int sizes[] = {1, 1, 4, 8, 2, 4, 8};
  return sizes[dtype];
}

uint32_t checksum(const uint8_t* bytes, size_t length);

// Checks all that does not depend on the sizes of a call's tensors.
Fault read_blob(const uint8_t* bytes, size_t length, Blob& blob);

}  // namespace qops::delegate
