// One fused op, ready to run. Nothing here knows ExecuTorch, so it can be tested without it.
#pragma once

#include <memory>

#include "blob.h"

namespace qops::delegate {

// A tensor or an integer that the caller passes.
struct Value {
  enum Kind { kOther, kTensor, kInteger } kind = kOther;
  int64_t integer = 0;
  void* data = nullptr;
  int32_t dtype = -1;
  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};  // In elements.

  bool empty() const;
};

// The dense tensor of `record`'s dtype and dim order, with the given sizes.
Value dense(const TensorRecord& record, const int64_t* sizes, void* data);

// Every slot's tensor during one call. An absent one has the kind `kOther`.
struct Operands {
  Value tensors[kSlots];
  int64_t size[2] = {};  // What an upsample is asked for, or zeros if it has scale factors.

  const Value& operator[](Slot slot) const { return tensors[slot]; }
};

class Layer {
 public:
  // The bytes must outlive the layer, which reads its constants from them.
  Fault load(const void* bytes, size_t length);

  const Blob& blob() const { return blob_; }

  // Checks the inputs, which are all arguments but the last, and derives the result's sizes.
  Fault prepare(const Value* inputs, Operands& operands) const;

  // Checks that `out` has the sizes that `prepare` derived, and fills it.
  Fault run(const qops_context& context, Operands& operands, const Value& out) const;

 private:
  Blob blob_{};
  const uint8_t* bytes_ = nullptr;
  std::unique_ptr<qops_weight_cache, void (*)(qops_weight_cache*)> cache_{nullptr,
                                                                          qops_weight_cache_delete};
};

// shapes.cpp: checks that the operands fit each other, and sets `out`'s rank and sizes.
Fault derive_result(const Blob& blob, const Operands& operands, Value& out);

// launch.cpp: calls the kernels on checked operands with a non-empty result.
qops_status launch(const qops_context& context, const Blob& blob, const Operands& operands,
                   qops_weight_cache* cache);

inline Fault expect(bool condition, const char* subject, const char* problem) {
  return condition ? Fault{} : Fault{Fault::kBadArgument, subject, problem};
}

}  // namespace qops::delegate
