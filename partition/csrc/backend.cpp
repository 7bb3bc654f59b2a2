// The ExecuTorch backend "QopsBackend". Linking this file registers it.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <new>

#include "layer.h"

namespace qops::delegate {

namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::SizesType;

// In the order of `qops_dtype`.
constexpr ScalarType kScalarTypes[] = {ScalarType::Char,   ScalarType::Byte,  ScalarType::Float,
                                       ScalarType::Double, ScalarType::Short, ScalarType::Int,
                                       ScalarType::Long};

Value value_of(const et::EValue& argument) {
  if (argument.isInt()) return {Value::kInteger, argument.toInt()};
  if (!argument.isTensor()) return {};
  const auto& tensor = argument.toTensor();
  Value value{Value::kTensor, 0, tensor.mutable_data_ptr(), -1, int(tensor.dim())};
  for (int dtype = 0; dtype <= QOPS_INT64; ++dtype) {
    if (kScalarTypes[dtype] == tensor.scalar_type()) value.dtype = dtype;
  }
  for (int dim = 0; dim < value.rank && dim < kMaxRank; ++dim) {
    value.sizes[dim] = tensor.size(dim);
    value.strides[dim] = tensor.strides()[dim];
  }
  return value;
}

void run_on_pool(void (*work)(void*), void* argument, unsigned threads, unsigned) {
  // Each call of `work` takes ranges until none is left.
  executorch::extension::parallel_for(0, threads, 1, [&](int64_t, int64_t) { work(argument); });
}

et::Error report(const Fault& fault) {
  if (!fault) return et::Error::Ok;
  ET_LOG(Error, "qops: %s %s", fault.subject, fault.problem);
  switch (fault.kind) {
    case Fault::kBadBlob:
      return et::Error::InvalidProgram;
    case Fault::kNewerBlob:
      return et::Error::DelegateInvalidCompatibility;
    case Fault::kOutOfMemory:
      return et::Error::MemoryAllocationFailed;
    default:
      return et::Error::InvalidArgument;
  }
}

Fault call(const Layer& layer, et::Span<et::EValue*> arguments) {
  const size_t count = layer.blob().arguments;
  QOPS_TRY(expect(arguments.size() == count, "the call", "has the wrong number of arguments"));
  Value inputs[kMaxArguments];
  for (size_t i = 0; i + 1 < count; ++i) inputs[i] = value_of(*arguments[i]);
  Operands operands;
  QOPS_TRY(layer.prepare(inputs, operands));

  const et::EValue& out = *arguments[count - 1];
  QOPS_TRY(expect(out.isTensor(), "out", "is not a tensor"));
  SizesType sizes[kMaxRank];
  const Value& result = operands[kOut];
  for (int dim = 0; dim < result.rank; ++dim) sizes[dim] = SizesType(result.sizes[dim]);
  QOPS_TRY(expect(et::resize_tensor(out.toTensor(), {sizes, size_t(result.rank)}) == et::Error::Ok,
                  "out", "cannot take the result's shape"));
  const auto threads = int32_t(executorch::extension::get_thread_count());
  return layer.run({run_on_pool, threads, qops_best_isa()}, operands, value_of(out));
}

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context,
                                       et::FreeableBuffer* processed,
                                       et::ArrayRef<et::CompileSpec>) const override {
    void* memory = context.get_runtime_allocator()->allocateInstance<Layer>();
    if (!memory) return et::Error::MemoryAllocationFailed;
    Layer* layer = new (memory) Layer;
    // The method keeps `processed` for as long as the layer lives.
    if (const Fault fault = layer->load(processed->data(), processed->size())) {
      layer->~Layer();
      return report(fault);
    }
    return layer;
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override {
    return report(call(*static_cast<Layer*>(handle), arguments));
  }

  void destroy(et::DelegateHandle* handle) const override {
    if (handle) static_cast<Layer*>(handle)->~Layer();
  }
};

Backend backend;
[[maybe_unused]] const et::Error registered = et::register_backend({"QopsBackend", &backend});

}  // namespace

}  // namespace qops::delegate
