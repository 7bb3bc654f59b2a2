// Executes a plan: turns each step's buffer places into addresses, and calls its kernel. A run
// makes no heap allocation in this file.
#include <algorithm>
#include <cstring>

#include "plan.h"
#include "scratch.h"
#include "team.h"
#include "workspace.h"

namespace qops {
namespace {

// A scratch copy of a step's arguments to write addresses into, since threads share the plan.
struct Call {
  explicit Call(const Step& step) : args(step.args) {
    args.directions = directions = scratch_copy(step.directions.data(), args.direction_count);
    args.tail = scratch_copy(args.tail, args.tail_length);
  }

  template <typename Visit>
  void for_each_matrix(const Visit& visit) {
    if (!directions) return visit(args);
    for (Direction* d = directions; d < directions + args.direction_count; ++d) {
      visit(d->input), visit(d->state), visit(d->projection);
    }
  }

  Args args;
  Direction* directions = nullptr;
};

// The content hash of each weight of a step. A bidirectional LSTM layer has the most, with six.
struct Fingerprints {
  uint64_t of[6] = {};
};

class Runner {
 public:
  Runner(const Plan& plan, const qops_value* inputs, void* const* outputs,
         const qops_observer* observer)
      : plan_(plan),
        inputs_(inputs),
        outputs_(outputs),
        observer_(observer),
        arena_(Workspace::of_this_thread().arena.data()) {}

  void run(Context context) const {
    context.forced = Method(plan_.options.kernel), context.used = &used_;
    auto chain = plan_.chains.begin();
    for (int64_t i = 0; i < int64_t(plan_.steps.size()); ++i) {
      const ScratchScope scope;
      if (chain != plan_.chains.end() && chain->begin == i) {
        run_chain(context, *chain);
        i = chain++->end - 1;
      } else {
        Call call(plan_.steps[i]);
        Fingerprints fingerprints;
        bind(call, fingerprints);
        observed(plan_.steps[i], [&] { launch_loops(context, plan_.steps[i], call.args); });
      }
    }
  }

  // Packs the constant weights ahead of any run. A chained step is packed once for each distinct
  // band height, since the choice of kernel, and so the packed format, depends on it.
  void pack(Context context) const {
    context.forced = Method(plan_.options.kernel);
    auto chain = plan_.chains.begin();
    for (int64_t i = 0; i < int64_t(plan_.steps.size()); ++i) {
      if (chain != plan_.chains.end() && chain->end == i) ++chain;
      const bool is_chained = chain != plan_.chains.end() && chain->begin <= i;
      if (!is_chained) pack_step(context, i, nullptr, 0);
      std::vector<int64_t> heights;
      for (size_t band = 0; is_chained && band < chain->bands.size(); ++band) {
        const int64_t height = chain->bands[band][i - chain->begin].count();
        if (!height || std::count(heights.begin(), heights.end(), height)) continue;
        heights.push_back(height);
        pack_step(context, i, &*chain, band);
      }
    }
  }

 private:
  uint8_t* address(int64_t index) const {
    const Buffer& buffer = plan_.buffers[index];
    if (buffer.kind == Buffer::kArena) return arena_ + buffer.index;
    return static_cast<uint8_t*>(buffer.kind == Buffer::kInput ? inputs_[buffer.index].data
                                                               : outputs_[buffer.index]);
  }

  bool is_constant(qops_place place) const {
    return place.buffer < 0 || plan_.buffers[place.buffer].is_frozen;
  }

  // Gives the call's tensors their addresses, and its weights their caches. While packing there are
  // no outputs, and only the constants get addresses.
  void bind(Call& call, Fingerprints& fingerprints) const {
    for_each_place(call.args, call.directions, [&](auto& used) {
      if (!outputs_ && !is_constant(used.place)) return;
      const void* first = used.place.buffer < 0 ? used.data : address(used.place.buffer);
      if (first) used.data = static_cast<uint8_t*>(const_cast<void*>(first)) + used.place.offset;
    });
    uint64_t* next = fingerprints.of;
    call.for_each_matrix([&](Matrix& matrix) {
      const qops_tensor& weight = matrix.weight;
      matrix.fingerprint = next++;
      matrix.is_constant = is_constant(weight.place) && is_constant(weight.zero_point.place);
      if (matrix.is_constant || weight.place.buffer < 0) return;
      const Buffer& buffer = plan_.buffers[weight.place.buffer];
      if (buffer.kind != Buffer::kInput) {
        matrix.cache = nullptr;  // This weight is computed on every run, so caching is no use.
      } else if (inputs_[buffer.index].cache) {
        matrix.cache = inputs_[buffer.index].cache;
      }
    });
  }

  template <typename Work>
  void observed(const Step& step, const Work& work) const {
    if (!observer_) return work();
    struct Ending {
      ~Ending() { observer->end(observer->self, used); }
      const qops_observer* observer;
      const Method& used;
    } const ending{observer_, used_ = kAnyMethod};
    observer_->start(observer_->self, step.node->op->label, step.node->module.c_str());
    work();
  }

  void launch_loops(const Context& context, const Step& step, Args& args, size_t depth = 0) const {
    if (step.only_checks) return check_values(*step.node, args.x);
    if (depth == step.loops.size())
      return launch(step.kernel, plan_.options.max_isa, context, args);
    const auto tensors = tensors_of(args);
    for (int64_t i = 0; i < step.loops[depth].size; ++i) {
      Args inner = args;
      for (size_t t = 0; t < tensors.size(); ++t) {
        void*& data = tensors_of(inner)[t]->data;
        if (data)
          data = static_cast<uint8_t*>(data) +
                 i * step.loops[depth].strides[t] * element_size(tensors[t]->dtype);
      }
      launch_loops(context, step, inner, depth + 1);
    }
  }

  // Narrows step `i`'s tensors to the images from `image` on that the chain takes at once, and to
  // the rows of one band.
  void narrow(Args& args, const Chain& chain, int64_t i, int64_t image, size_t band) const {
    const Rows rows = chain.bands[band][i - chain.begin], read = rows_read(plan_.steps[i], rows);
    const Rows x_rows{std::max<int64_t>(read.begin, 0), std::min(read.end, args.x.sizes[2])};
    args.window.padding[0] = x_rows.begin - read.begin;
    args.first_x_row = x_rows.begin, args.first_out_row = rows.begin;
    for_each_image(args, [&](qops_tensor& t, bool) {
      if (!is_present(t)) return;
      const Rows own = &t == &args.x ? x_rows : rows;
      const int64_t window = t.place.buffer < 0 ? -1 : plan_.buffers[t.place.buffer].window;
      const int64_t skipped =
          window < 0 ? image * t.strides[0] + own.begin * t.strides[2]
                     : (own.begin - chain.windows[window].held[band].begin) * t.strides[2];
      t.place.offset += skipped * element_size(t.dtype);
      t.sizes[0] = std::min(chain.images, t.sizes[0] - image), t.sizes[2] = own.count();
    });
  }

  // Carries over the rows that `band` shares with the band before it. With `saves` they are copied
  // from the window to its halo buffer, and otherwise from there to the start of the window.
  void pass_halo(const Chain::Window& window, size_t band, bool saves) const {
    if (band == 0 || band == window.held.size()) return;
    const Rows before = window.held[band - 1], halo{window.held[band].begin, before.end};
    if (!halo.count()) return;
    uint8_t *kept = address(window.halo), *rows = address(window.buffer);
    std::memcpy(saves ? kept : rows,
                saves ? rows + (halo.begin - before.begin) * window.row_bytes : kept,
                halo.count() * window.row_bytes);
  }

  void run_chain(const Context& context, const Chain& chain) const {
    Fingerprints* fingerprints = scratch<Fingerprints>(chain.end - chain.begin);
    std::uninitialized_fill_n(fingerprints, chain.end - chain.begin, Fingerprints{});
    for (int64_t image = 0; image < plan_.steps[chain.begin].args.out.sizes[0];
         image += chain.images) {
      for (size_t band = 0; band < chain.bands.size(); ++band) {
        for (int64_t i = chain.begin; i < chain.end; ++i) {
          observed(plan_.steps[i], [&] {
            for (const auto& window : chain.windows) {
              if (window.first_step == i) pass_halo(window, band, false);
            }
            if (chain.bands[band][i - chain.begin].count()) {
              const ScratchScope scope;
              Call call(plan_.steps[i]);
              narrow(call.args, chain, i, image, band);
              bind(call, fingerprints[i - chain.begin]);
              launch(plan_.steps[i].kernel, plan_.options.max_isa, context, call.args);
            }
            for (const auto& window : chain.windows) {
              if (window.last_step == i) pass_halo(window, band + 1, true);
            }
          });
        }
      }
    }
  }

  void pack_step(Context context, int64_t i, const Chain* chain, size_t band) const {
    const ScratchScope scope;
    Call call(plan_.steps[i]);
    if (chain) narrow(call.args, *chain, i, 0, band);
    Fingerprints fingerprints;
    bind(call, fingerprints);
    bool is_constant = call.args.cache || call.directions;
    call.for_each_matrix([&](const Matrix& matrix) { is_constant &= matrix.is_constant; });
    for (const Purpose purpose : {Purpose::kPack, Purpose::kReserve}) {
      context.purpose = purpose;
      if (is_constant) launch(plan_.steps[i].kernel, plan_.options.max_isa, context, call.args);
    }
  }

  const Plan& plan_;
  const qops_value* inputs_;
  void* const* outputs_;
  const qops_observer* observer_;
  uint8_t* arena_;
  mutable Method used_ = kAnyMethod;
};

}  // namespace

void pack_weights(const Plan& plan, const qops_value* inputs) {
  Runner(plan, inputs, nullptr, nullptr).pack({plan.options.pool, plan.options.threads});
}

void run(const Plan& plan, const qops_value* inputs, void* const* outputs,
         const qops_observer* observer) {
  const Runner runner(plan, inputs, outputs, observer);
  const Context context{plan.options.pool, plan.options.threads};
  if (!plan.needs_team) return runner.run(context);
  with_team(context, [&runner](const Context& held) { runner.run(held); });
}

}  // namespace qops
