#include "session.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>

namespace qops::bridge {
namespace {

using Clock = std::chrono::steady_clock;

// In the order of `qops_dtype`.
const int32_t kTorchDtypes[] = {aoti_torch_dtype_int8(),    aoti_torch_dtype_uint8(),
                                aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                aoti_torch_dtype_int16(),   aoti_torch_dtype_int32(),
                                aoti_torch_dtype_int64()};

// These acquire and release Python's GIL. They are null in a process without Python.
int (*lock_python)();
void (*unlock_python)(int);
std::atomic<int32_t> max_isa{-1}, forced_kernel{0};
std::atomic<int64_t> band_bytes{0};

// Runs tasks on PyTorch's own threads. A second pool would compete for cores with their spinning.
void run_on_pool(void (*task)(void*, int32_t), void* argument, int32_t count) {
  std::pair job{task, argument};
  const auto work = [](int64_t begin, int64_t end, void* given) {
    const auto [task, argument] = *static_cast<decltype(job)*>(given);
    while (begin < end) task(argument, int32_t(begin++));
  };
  check(torch_parallel_for(0, count, 1, work, &job));
}

// A record of each layer run while a thread is timing. `programs` keeps the names' memory alive.
struct Timings {
  struct Layer {
    const char *op, *module, *kernel;
    Clock::duration time;
  };
  std::vector<Layer> layers;
  std::vector<Program> programs;
};
thread_local std::optional<Timings> timings;

// Reports each layer to `torch.profiler` if `records` is set, as an op event nested in a module
// event. It also adds the layer's time to `own`, unless that is null.
struct Observer {
  static void start(void* self, const char* op, const char* module) {
    Observer& o = *static_cast<Observer*>(self);
    if (o.records && *module) aoti_record_function_start(module, nullptr, nullptr, 0, &o.events[1]);
    if (o.records) aoti_record_function_start(op, nullptr, nullptr, 0, &o.events[0]);
    o.op = op, o.module = module;
    if (o.own) o.started = Clock::now();
  }

  static void end(void* self, int32_t kernel) {
    Observer& o = *static_cast<Observer*>(self);
    if (o.own)
      o.own->layers.push_back({o.op, o.module, qops_kernel_name(kernel), Clock::now() - o.started});
    for (AtenRecordFunctionOpaque*& event : o.events) {
      if (event) aoti_record_function_end(event), event = nullptr;
    }
  }

  bool records;
  Timings* own;
  AtenRecordFunctionOpaque* events[2] = {};
  const char *op = nullptr, *module = nullptr;
  Clock::time_point started = {};
};

// Checks the layout at `next` (dtype, rank, sizes, strides) against `out`, returns its strides, and
// advances `next` to the following layout.
const int64_t* strides_for(const qops_value& out, const int64_t*& next, const int64_t* end) {
  const int64_t *sizes = next + 2, *strides = sizes + out.rank;
  bool fits = end - next >= 2 + 2 * out.rank && next[0] == out.dtype && next[1] == out.rank;
  const bool is_empty = std::count(out.sizes, out.sizes + out.rank, 0);
  for (int dim = 0; fits && dim < out.rank; ++dim) {
    fits = sizes[dim] == out.sizes[dim] &&
           (is_empty || sizes[dim] == 1 || strides[dim] == out.strides[dim]);
  }
  if (!fits) throw std::invalid_argument("layouts does not fit the program's results");
  next = strides + out.rank;
  return strides;
}

}  // namespace

qops_dtype dtype_from_torch(int32_t dtype) {
  return qops_dtype(std::find(std::begin(kTorchDtypes), std::end(kTorchDtypes), dtype) -
                    kTorchDtypes);
}

qops_value describe(const Tensor& tensor) {
  const void* data = nullptr;
  int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
  int32_t dtype = -1;
  AtenTensorOpaque* handle = tensor.get();
  check(torch_get_const_data_ptr(handle, &data) | aoti_torch_get_dim(handle, &rank) |
        aoti_torch_get_sizes(handle, &sizes) | aoti_torch_get_strides(handle, &strides) |
        aoti_torch_get_dtype(handle, &dtype));
  return {const_cast<void*>(data), sizes, strides, int32_t(rank),
          dtype_from_torch(dtype), 0,     nullptr};
}

void Session::add_tensor(uint64_t handle) {
  inputs.push_back(describe(tensors_.emplace_back(reinterpret_cast<AtenTensorOpaque*>(handle))));
}

void Session::run(const Program& program, const std::vector<int64_t>* layouts) {
  uint32_t threads = 1;
  check(torch_get_num_threads(&threads));
  const qops_options options{run_on_pool, int32_t(threads), max_isa, band_bytes, forced_kernel};
  const qops_plan* plan;
  raise_unless_ok(
      qops_reshape(program.get(), &options, inputs.data(), int32_t(inputs.size()), &plan));
  const std::unique_ptr<const qops_plan, void (*)(const qops_plan*)> holder(plan, qops_release);

  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (!qops_is_weight(plan, int32_t(i))) continue;
    inputs[i].cache = caches_.emplace_back(cache_for(tensors_[i], inputs[i].data)).get();
  }
  const int64_t* next = layouts ? layouts->data() : nullptr;
  for (int32_t i = 0; i < qops_output_count(program.get()); ++i) {
    const qops_value& out = qops_outputs(plan)[i];
    const int64_t* strides =
        layouts ? strides_for(out, next, layouts->data() + layouts->size()) : out.strides;
    AtenTensorOpaque* handle;
    check(aoti_torch_empty_strided(out.rank, out.sizes, strides, kTorchDtypes[out.dtype],
                                   aoti_torch_device_type_cpu(), 0, &handle));
    outputs_.push_back(describe(results.emplace_back(handle)).data);
  }
  if (timings) timings->programs.push_back(program);
  // Only a region, which has `layouts`, needs profiler events. The dispatcher records direct calls.
  Observer observer{layouts != nullptr, timings ? &*timings : nullptr};
  const qops_observer hooks{Observer::start, Observer::end, &observer};
  raise_unless_ok(qops_run(plan, inputs.data(), outputs_.data(), &hooks));
}

void Session::clear() {
  // Releasing a tensor that Python owns takes the GIL. With many tensors, taking it once is faster.
  const bool locks = lock_python && tensors_.size() > 16;
  const int state = locks ? lock_python() : 0;
  tensors_.clear();
  if (locks) unlock_python(state);
  inputs.clear(), results.clear(), caches_.clear(), outputs_.clear();
}

}  // namespace qops::bridge

// qops/native/library.py calls these through ctypes.
extern "C" {

QOPS_API void qops_torch_configure(int32_t max_isa, int64_t band_bytes, int32_t kernel) {
  qops::bridge::forced_kernel = kernel;
  qops::bridge::max_isa = max_isa, qops::bridge::band_bytes = band_bytes;
}

QOPS_API void qops_torch_set_lock(int (*lock)(), void (*unlock)(int)) {
  qops::bridge::unlock_python = unlock, qops::bridge::lock_python = lock;
}

QOPS_API void qops_torch_start_timing() { qops::bridge::timings.emplace().layers.reserve(1024); }

// Calls `report` with each layer's op, module and kernel, and its seconds.
QOPS_API void qops_torch_stop_timing(void (*report)(const char*, const char*, const char*,
                                                    double)) {
  if (!qops::bridge::timings) return;  // A nested timing has taken the layers.
  for (const auto& layer : qops::bridge::timings->layers) {
    report(layer.op, layer.module, layer.kernel, std::chrono::duration<double>(layer.time).count());
  }
  qops::bridge::timings.reset();
}
}
