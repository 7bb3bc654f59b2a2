// The ExecuTorch backend "QopsBackend", which runs one program. Linking this file registers it.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/event_tracer_hooks_delegate.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <algorithm>
#include <memory>
#include <new>

#include "qops.h"

namespace qops::delegate {
namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;

constexpr int kMostDimensions = et::kTensorDimensionLimit;

// In the order of `qops_dtype`.
constexpr ScalarType kScalarTypes[] = {ScalarType::Char,   ScalarType::Byte,  ScalarType::Float,
                                       ScalarType::Double, ScalarType::Short, ScalarType::Int,
                                       ScalarType::Long};

// In the order of `qops_status`.
constexpr et::Error kErrors[] = {et::Error::Ok, et::Error::InvalidProgram,
                                 et::Error::DelegateInvalidCompatibility,
                                 et::Error::InvalidArgument, et::Error::MemoryAllocationFailed};

struct Layout {
  int64_t sizes[kMostDimensions], strides[kMostDimensions];
};

// The state of one delegate call site. It and its arrays come from the method's runtime allocator.
struct Handle {
  qops_program* program;
  qops_value* inputs;
  Layout* layouts;
  void** outputs;
};

et::Error report(qops_status status, const char* message = qops_error()) {
  if (status) ET_LOG(Error, "qops: %s", message);
  return kErrors[status];
}

// Describes an argument for the C interface. The result's sizes and strides point into `layout`.
qops_value value_of(const et::EValue& argument, Layout& layout) {
  qops_value value{nullptr, layout.sizes, layout.strides, -1, QOPS_OTHER_DTYPE, 0, nullptr};
  if (argument.isInt()) value.integer = argument.toInt();
  if (!argument.isTensor() || argument.toTensor().dim() > kMostDimensions) return value;
  const auto& tensor = argument.toTensor();
  value.data = tensor.mutable_data_ptr(), value.rank = int32_t(tensor.dim());
  value.dtype = qops_dtype(std::find(kScalarTypes, std::end(kScalarTypes), tensor.scalar_type()) -
                           kScalarTypes);
  std::copy_n(tensor.sizes().begin(), value.rank, layout.sizes);
  std::copy_n(tensor.strides().begin(), value.rank, layout.strides);
  return value;
}

// Resizes `out` to the shape that the program writes, and sets `data` to its memory. Returns null,
// or the reason why `out` cannot take the result.
const char* fit(et::EValue& out, const qops_value& wanted, void*& data) {
  if (!out.isTensor() || wanted.rank > kMostDimensions) return "out is not a tensor";
  executorch::aten::SizesType sizes[kMostDimensions];
  std::copy_n(wanted.sizes, wanted.rank, sizes);
  if (!std::equal(sizes, sizes + wanted.rank, wanted.sizes) ||
      et::resize_tensor(out.toTensor(), {sizes, size_t(wanted.rank)}) != et::Error::Ok) {
    return "out cannot take the result's shape";
  }
  Layout layout;
  const qops_value given = value_of(out, layout);
  data = given.data;
  if (given.dtype != wanted.dtype) return "out has the wrong dtype";
  for (int dim = 0; dim < wanted.rank && out.toTensor().numel(); ++dim) {
    if (sizes[dim] > 1 && given.strides[dim] != wanted.strides[dim])
      return "out has the wrong dim order";
  }
  return nullptr;
}

void run_on_pool(void (*task)(void*, int32_t), void* argument, int32_t count) {
  executorch::extension::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    while (begin < end) task(argument, int32_t(begin++));
  });
}

// Reports each layer to ExecuTorch's event tracer, under its module's name or else its op's.
struct Tracing {
  static void start(void* self, const char* op, const char* module) {
    Tracing& t = *static_cast<Tracing*>(self);
    t.event = et::event_tracer_start_profiling_delegate(t.tracer, *module ? module : op,
                                                        et::kUnsetDelegateDebugIntId);
  }
  static void end(void* self, int32_t) {
    const Tracing& t = *static_cast<Tracing*>(self);
    et::event_tracer_end_profiling_delegate(t.tracer, t.event);
  }

  et::EventTracer* tracer;
  et::EventTracerEntry event;
};

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context,
                                       et::FreeableBuffer* processed,
                                       et::ArrayRef<et::CompileSpec>) const override {
    // The program points into `processed`, which the method keeps alive until `destroy`.
    qops_program* program;
    if (const qops_status status = qops_create(processed->data(), processed->size(), &program)) {
      return report(status);
    }
    et::MemoryAllocator& memory = *context.get_runtime_allocator();
    const size_t inputs = qops_input_count(program) + 1, outputs = qops_output_count(program) + 1;
    const Handle handle{program, memory.allocateList<qops_value>(inputs),
                        memory.allocateList<Layout>(inputs), memory.allocateList<void*>(outputs)};
    void* const place = memory.allocateInstance<Handle>();
    if (place && handle.inputs && handle.layouts && handle.outputs)
      return new (place) Handle(handle);
    qops_delete(program);
    return et::Error::MemoryAllocationFailed;
  }

  et::Error execute(et::BackendExecutionContext& context, et::DelegateHandle* given,
                    et::Span<et::EValue*> arguments) const override {
    const Handle& handle = *static_cast<Handle*>(given);
    const int32_t inputs = qops_input_count(handle.program),
                  outputs = qops_output_count(handle.program);
    if (arguments.size() != size_t(inputs + outputs)) {
      return report(QOPS_BAD_ARGUMENT, "the call has the wrong number of arguments");
    }
    for (int32_t i = 0; i < inputs; ++i)
      handle.inputs[i] = value_of(*arguments[i], handle.layouts[i]);
    const auto threads = int32_t(executorch::extension::get_thread_count());
    const qops_options options{run_on_pool, threads, -1, 0, 0};
    const qops_plan* plan;
    if (const qops_status status =
            qops_reshape(handle.program, &options, handle.inputs, inputs, &plan)) {
      return report(status);
    }
    const std::unique_ptr<const qops_plan, void (*)(const qops_plan*)> holder(plan, qops_release);
    for (int32_t i = 0; i < outputs; ++i) {
      const char* problem = fit(*arguments[inputs + i], qops_outputs(plan)[i], handle.outputs[i]);
      if (problem) return report(QOPS_BAD_ARGUMENT, problem);
    }
    Tracing tracing{context.event_tracer(), {}};
    const qops_observer observer{Tracing::start, Tracing::end, &tracing};
    return report(
        qops_run(plan, handle.inputs, handle.outputs, tracing.tracer ? &observer : nullptr));
  }

  void destroy(et::DelegateHandle* handle) const override {
    if (handle) qops_delete(static_cast<Handle*>(handle)->program);
  }
};

Backend backend;
[[maybe_unused]] const et::Error registered = et::register_backend({"QopsBackend", &backend});

}  // namespace
}  // namespace qops::delegate
