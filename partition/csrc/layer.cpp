#include "layer.h"

#include <algorithm>

namespace qops::delegate {

namespace {

// Small enough that no stride or count of bytes overflows.
bool is_addressable(const Value& tensor) {
  double count = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.sizes[dim] < 0 || tensor.sizes[dim] > INT32_MAX) return false;
    count *= double(std::max<int64_t>(tensor.sizes[dim], 1));
  }
  return count <= 0x1p48;
}

Fault check_shape(const TensorRecord& record, const Value& tensor, const char* name) {
  QOPS_TRY(expect(tensor.rank == record.rank, name, "has the wrong number of dimensions"));
  for (int dim = 0; dim < record.rank; ++dim) {
    QOPS_TRY(expect(record.sizes[dim] == -1 || record.sizes[dim] == tensor.sizes[dim], name,
                    "has the wrong shape"));
  }
  return expect(is_addressable(tensor), name, "is too large");
}

Fault check_tensor(const TensorRecord& record, const Value& tensor, const char* name) {
  QOPS_TRY(expect(tensor.kind == Value::kTensor, name, "is not a tensor"));
  QOPS_TRY(expect(tensor.dtype == record.dtype, name, "has the wrong dtype"));
  QOPS_TRY(check_shape(record, tensor, name));
  if (tensor.empty()) return {};
  const Value expected = dense(record, tensor.sizes, nullptr);
  for (int dim = 0; dim < record.rank; ++dim) {
    QOPS_TRY(expect(tensor.sizes[dim] == 1 || tensor.strides[dim] == expected.strides[dim], name,
                    "has the wrong dim order"));
  }
  QOPS_TRY(expect(tensor.data, name, "has no data"));
  return expect(reinterpret_cast<uintptr_t>(tensor.data) % element_size(tensor.dtype) == 0, name,
                "is misaligned");
}

}  // namespace

bool Value::empty() const { return std::count(sizes, sizes + rank, 0) > 0; }

Value dense(const TensorRecord& record, const int64_t* sizes, void* data) {
  Value tensor{Value::kTensor, 0, data, record.dtype, record.rank};
  uint64_t stride = 1;  // Unsigned, since sizes may be checked only afterwards.
  for (int i = record.rank - 1; i >= 0; --i) {
    const int dim = record.dim_order[i];
    tensor.sizes[dim] = sizes[dim];
    tensor.strides[dim] = int64_t(stride);
    stride *= uint64_t(sizes[dim]);
  }
  return tensor;
}

Fault Layer::load(const void* bytes, size_t length) {
  bytes_ = static_cast<const uint8_t*>(bytes);
  QOPS_TRY(read_blob(bytes_, length, blob_));
  if (!blob_.tensors[kWeight].offset) return {};
  cache_.reset(qops_weight_cache_new());
  return cache_ ? Fault{} : Fault{Fault::kOutOfMemory, "the weight cache", "ran out of memory"};
}

Fault Layer::prepare(const Value* inputs, Operands& operands) const {
  for (int slot = 0; slot < kOut; ++slot) {
    const TensorRecord& record = blob_.tensors[slot];
    Value& tensor = operands.tensors[slot] = {};
    if (!record.present()) continue;
    int64_t sizes[kMaxRank];
    std::copy_n(record.sizes, kMaxRank, sizes);
    tensor = record.offset ? dense(record, sizes, const_cast<uint8_t*>(bytes_) + record.offset)
                           : inputs[record.argument];
    QOPS_TRY(check_tensor(record, tensor, kSlotNames[slot]));
    // The kernels then see one spelling of each layout.
    tensor = dense(record, tensor.sizes, tensor.data);
  }
  for (int axis = 0; axis < 2 && blob_.op == kUpsample; ++axis) {
    operands.size[axis] = blob_.size[axis];
    if (blob_.size_arguments[axis] < 0) continue;
    const Value& size = inputs[blob_.size_arguments[axis]];
    QOPS_TRY(expect(size.kind == Value::kInteger, "size", "is not an integer"));
    operands.size[axis] = size.integer;
  }
  Value& out = operands.tensors[kOut] = {};
  QOPS_TRY(derive_result(blob_, operands, out));
  return check_shape(blob_.tensors[kOut], out, "the result");
}

Fault Layer::run(const qops_context& context, Operands& operands, const Value& out) const {
  QOPS_TRY(check_tensor(blob_.tensors[kOut], out, "out"));
  QOPS_TRY(expect(std::equal(out.sizes, out.sizes + out.rank, operands[kOut].sizes), "out",
                  "has the wrong shape"));
  if (out.empty()) return {};
  operands.tensors[kOut] = dense(blob_.tensors[kOut], out.sizes, out.data);
  const qops_status status = launch(context, blob_, operands, cache_.get());
  if (status == QOPS_OUT_OF_MEMORY) return {Fault::kOutOfMemory, "the kernel", "ran out of memory"};
  return expect(status == QOPS_OK, "the kernel", "does not run on this processor");
}

}  // namespace qops::delegate
