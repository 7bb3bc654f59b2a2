// Implements the C interface of qops.h, including each program's cache of plans.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <utility>

#include "error.h"
#include "lock.h"
#include "plan.h"
#include "processor.h"
#include "workspace.h"

using namespace qops;

struct qops_plan : Plan {
  using Plan::Plan;

  std::vector<int64_t> key;  // The layouts and options that it was made for.
  std::vector<qops_value> output_values;
  std::vector<bool> is_weight;
  // The reference count: one for the program's cache, and one for each caller not yet released.
  mutable std::atomic<int64_t> holders{1};
};

struct qops_program : Program {
  using Program::Program;

  std::array<const qops_plan*, 8> plans{};  // An LRU cache, most recently used first.
};

namespace {

// A plan with less work than this does not hold the pool's threads between layers. Work counts each
// element read or written as 1, and each multiply-add as 1/16.
constexpr double kTeamWork = 1 << 17;

thread_local char last_error[256];

// Runs `work`, and turns its exception into a status and a message for `qops_error`.
template <typename Work>
qops_status guarded(const Work& work) {
  const auto failure = [](qops_status status, const char* message) {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
  };
  try {
    work();
    return QOPS_OK;
  } catch (const Error& error) {
    return failure(error.status, error.message.c_str());
  } catch (const std::bad_alloc&) {
    return failure(QOPS_OUT_OF_MEMORY, "qops ran out of memory");
  }
}

// Visits the integers that make up a plan's cache key: the options and each input's layout.
template <typename Visit>
void for_each_fact(const qops_options& options, const qops_value* inputs, int32_t count,
                   const Visit& visit) {
  visit(reinterpret_cast<intptr_t>(options.pool)), visit(options.threads);
  visit(options.max_isa), visit(options.band_bytes), visit(options.kernel);
  for (const qops_value* input = inputs; input < inputs + count; ++input) {
    visit(input->rank), visit(input->rank < 0 ? input->integer : int64_t{input->dtype});
    for (int32_t dim = 0; dim < input->rank; ++dim)
      visit(input->sizes[dim]), visit(input->strides[dim]);
  }
}

// Returns a new reference to the cached plan for these options and inputs, or null.
const qops_plan* find_plan(qops_program& program, const qops_options& options,
                           const qops_value* inputs) {
  const Lock lock;
  for (auto plan = program.plans.begin(); plan != program.plans.end() && *plan; ++plan) {
    const int64_t *next = (*plan)->key.data(), *end = next + (*plan)->key.size();
    bool fits = true;
    for_each_fact(options, inputs, program.inputs,
                  [&](int64_t fact) { fits = fits && next < end && *next++ == fact; });
    if (!fits) continue;
    std::rotate(program.plans.begin(), plan, plan + 1);
    ++program.plans[0]->holders;
    return program.plans[0];
  }
  return nullptr;
}

void refuse_beyond_memory(double bytes) {
  static const double memory = physical_memory_bytes();
  if (bytes <= memory) return;
  fail(QOPS_OUT_OF_MEMORY, "these shapes need ", std::to_string(int64_t(bytes / 1e9)),
       " GB, which is more memory than this machine has");
}

// Runs the planning passes on a plan whose nodes have just been lowered to steps.
void finish(qops_plan& plan) {
  double output_bytes = 0, work = 0;
  for (const View& out : plan.outputs) {
    output_bytes += double(out.count() * element_size(out.dtype));
    plan.output_values.push_back(
        {nullptr, out.sizes.data(), out.strides.data(), out.rank(), out.dtype, 0, nullptr});
  }
  refuse_beyond_memory(output_bytes);
  // Running in bands could fit an image of any height into memory, but scheduling so many bands
  // could take as long as the run. So refuse an intermediate value of over 64 times the memory.
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.kind == Buffer::kArena) refuse_beyond_memory(double(buffer.bytes) / 64);
  }
  join_tails(plan);
  find_lifetimes(plan);
  form_chains(plan);
  lay_out_arena(plan);
  refuse_beyond_memory(output_bytes + double(plan.arena_bytes));

  // Find the inputs that need a weight cache, and estimate the work of one run.
  plan.is_weight.resize(plan.program.inputs);
  for (const Step& step : plan.steps) {
    const auto note = [&](const qops_tensor& weight) {
      if (weight.place.buffer < 0) return;
      const Buffer& buffer = plan.buffers[weight.place.buffer];
      const bool is_batch = step.kernel == Kernel::gemm && weight.sizes[0] > 1 && weight.strides[0];
      if (buffer.kind == Buffer::kInput && !buffer.is_frozen && !is_batch)
        plan.is_weight[buffer.index] = true;
    };
    note(step.args.weight);
    for (const Direction& d : step.directions)
      note(d.input.weight), note(d.state.weight), note(d.projection.weight);
    const auto count = [](const int64_t* sizes) {
      return double(sizes[0] * sizes[1] * sizes[2] * sizes[3]);
    };
    const double depth = count(step.args.weight.sizes) /
                         double(step.args.out.sizes[step.kernel == Kernel::conv2d ? 1 : 2]);
    work += count(step.args.x.sizes) + count(step.args.out.sizes) * (1 + depth / 16);
  }
  plan.needs_team = plan.options.threads > 1 && plan.steps.size() > 1 && work > kTeamWork;
}

}  // namespace

const char* qops_error() { return last_error; }

const char* qops_kernel_name(int32_t kernel) {
#define QOPS_NAME(method, name) name,
  static constexpr const char* kNames[] = {QOPS_FOR_EACH_METHOD(QOPS_NAME)};
#undef QOPS_NAME
  return size_t(kernel) < std::size(kNames) ? kNames[kernel] : nullptr;
}

qops_status qops_create(const void* blob, size_t size, qops_program** program) {
  return guarded([&] { *program = new qops_program(static_cast<const uint8_t*>(blob), size); });
}

void qops_delete(qops_program* program) {
  if (!program) return;
  Workspace& workspace = Workspace::of_this_thread();
  for (const qops_plan* plan : program->plans) {
    // Free this thread's arena if this program set its size, since an arena never shrinks.
    if (plan && size_t(plan->arena_bytes) == workspace.arena.size() && !workspace.is_in_use)
      workspace.arena = Memory();
    qops_release(plan);
  }
  delete program;
}

qops_status qops_reshape(qops_program* program, const qops_options* options,
                         const qops_value* inputs, int32_t count, const qops_plan** result) {
  return guarded([&] {
    expect(count == program->inputs, "the call has the wrong number of inputs");
    if ((*result = find_plan(*program, *options, inputs))) return;

    qops_options own = *options;
    own.threads = own.pool ? std::max(own.threads, 1) : 1;
    own.max_isa = qops_best_isa(own.max_isa);
    auto plan = std::make_unique<qops_plan>(*program, own, inputs);
    for_each_fact(*options, inputs, count, [&](int64_t fact) { plan->key.push_back(fact); });
    finish(*plan);
    Workspace::of_this_thread().reserve(plan->arena_bytes, own.threads);
    pack_weights(*plan, inputs);

    const Lock lock;
    std::rotate(program->plans.begin(), program->plans.end() - 1, program->plans.end());
    ++plan->holders;
    qops_release(std::exchange(program->plans[0], *result = plan.release()));
  });
}

void qops_release(const qops_plan* plan) {
  if (plan && --plan->holders == 0) delete plan;
}

int32_t qops_input_count(const qops_program* program) { return program->inputs; }
int32_t qops_output_count(const qops_program* program) { return program->outputs; }
int32_t qops_is_weight(const qops_plan* plan, int32_t input) { return plan->is_weight[input]; }
const qops_value* qops_outputs(const qops_plan* plan) { return plan->output_values.data(); }
int64_t qops_arena_bytes(const qops_plan* plan) { return plan->arena_bytes; }

qops_status qops_run(const qops_plan* plan, const qops_value* inputs, void* const* outputs,
                     const qops_observer* observer) {
  Workspace& workspace = Workspace::of_this_thread();
  workspace.is_in_use = true;
  const qops_status status = guarded([&] {
    for (const Buffer& buffer : plan->buffers) {
      if (buffer.kind == Buffer::kArena || !buffer.bytes) continue;
      const void* data =
          buffer.kind == Buffer::kInput ? inputs[buffer.index].data : outputs[buffer.index];
      expect(data && !(reinterpret_cast<uintptr_t>(data) & (element_size(buffer.whole.dtype) - 1)),
             "a tensor has no data, or is misaligned");
    }
    workspace.reserve(plan->arena_bytes, plan->options.threads);
    run(*plan, inputs, outputs, observer);
  });
  workspace.is_in_use = false;
  return status;
}
