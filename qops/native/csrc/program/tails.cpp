// Fuses the pointwise steps that follow a convolution (its tail) into it, so that they run while
// its float results are still in registers.
//
// Each of those steps becomes a few instructions that round exactly as the step would. A float
// value that only the tail reads is then never written to memory.
#include <algorithm>

#include "plan.h"

namespace qops {
namespace {

bool is_same(const qops_tensor& a, const qops_tensor& b) {
  return a.place.buffer == b.place.buffer && a.place.offset == b.place.offset &&
         a.dtype == b.dtype && std::equal(a.strides, a.strides + 4, b.strides);
}

// Whether a scale or zero point is a constant scalar, and not a tensor.
bool is_number(const qops_vector& vector) { return !vector.data && vector.place.buffer < 0; }

float scale_of(const qops_tensor& t) {
  return t.dtype == QOPS_FLOAT32 || !is_present(t) ? 1 : float(t.scale.value);
}

// Collects the tail of the step `first`, and translates it into instructions.
class Tail {
 public:
  Tail(const Plan& plan, int64_t first) : plan_(plan), first_(first) {
    results_.push_back(plan.steps[first].args.out);
  }

  // Appends `step` and returns true if it can be fused. It must be pointwise, and read a float
  // result of the convolution or of the tail so far.
  bool takes(const Step& step) {
    const Args& a = step.args;
    const qops_tensor& own = results_[0];
    if (step.kernel != Kernel::pointwise || !step.is_local || results_.size() == kMostSlots ||
        !std::equal(own.sizes, own.sizes + 4, a.out.sizes)) {
      return false;
    }
    bool follows = false;
    for (const qops_tensor* t : tensors_of(a)) {
      if (!is_present(*t)) continue;
      // Do not fuse a change of layout: the pointwise kernel does that faster than a convolution.
      const bool is_image = t->strides[2] || t->strides[3];
      if (is_image && (t->strides[1] == 1) != (own.strides[1] == 1)) return false;
      if (!is_number(t->scale) || !is_number(t->zero_point)) return false;
      if (t == &a.out) continue;
      if (slot_of(*t) < 0 && is_written(t->place.buffer)) return false;
      follows |= slot_of(*t) >= 0 && t != &a.slope;
    }
    if (follows) add(a);
    return follows;
  }

  int64_t steps() const { return int64_t(results_.size()); }
  const qops_tensor& out() const { return results_.back(); }

  // The tail's instructions, without the stores whose values nothing reads.
  std::vector<Instruction> instructions() const {
    const auto is_needed = [&](const Instruction& store) {
      if (store.slot >= 0) {
        return std::any_of(all_.begin(), all_.end(), [&](const Instruction& each) {
          return each.slot == store.slot && each.kind != Instruction::kStore;
        });
      }
      const Buffer& written = plan_.buffers[store.tensor.place.buffer];
      return written.kind != Buffer::kArena || written.last >= first_ + steps();
    };
    std::vector<Instruction> needed;
    std::copy_if(all_.begin(), all_.end(), std::back_inserter(needed), [&](const auto& each) {
      return each.kind != Instruction::kStore || is_needed(each);
    });
    return needed;
  }

 private:
  // The slot in which the tail keeps the float tensor `t`, or -1 if `t` is not one of its results.
  int32_t slot_of(const qops_tensor& t) const {
    for (size_t i = 0; t.dtype == QOPS_FLOAT32 && i < results_.size(); ++i) {
      if (is_same(t, results_[i])) return int32_t(i);
    }
    return -1;
  }

  bool is_written(int64_t buffer) const {
    return std::any_of(results_.begin(), results_.end(),
                       [=](const qops_tensor& each) { return each.place.buffer == buffer; });
  }

  void read(Instruction::Kind kind, qops_tensor t, float scale) {
    t.scale.value = scale;
    all_.push_back(slot_of(t) < 0 ? Instruction{kind, t} : Instruction{kind, {}, slot_of(t)});
  }

  // Translates one pointwise step. The arithmetic follows the order of `EpilogueWriter::finish`, so
  // that it rounds the same way.
  void add(const Args& a) {
    // Store the previous result both to memory and to its slot. `instructions` drops unused stores.
    const auto held = int32_t(results_.size() - 1);
    all_.push_back({Instruction::kStore, results_[held]});
    all_.push_back({Instruction::kStore, {}, held});
    const qops_epilogue& epilogue = a.epilogue;
    qops_tensor x = a.x, factor = a.factor, residual = epilogue.residual;
    const float scale = scale_of(x) * scale_of(factor);
    const bool is_a_sum = !is_present(factor) && x.dtype == QOPS_FLOAT32 && epilogue.gain == 1;
    if (slot_of(factor) == held) std::swap(x, factor);
    if (slot_of(residual) == held && is_a_sum) std::swap(x, residual);
    if (slot_of(x) != held) read(Instruction::kLoad, x, 1);
    if (is_present(factor)) read(Instruction::kMultiply, factor, 1);
    for (const float number : {scale, epilogue.gain}) {
      if (number != 1) all_.push_back({Instruction::kMultiply, {}, -1, number});
    }
    if (is_present(residual)) read(Instruction::kAdd, residual, scale_of(residual));
    if (epilogue.activation != QOPS_NONE) {
      read(Instruction::kActivate, a.slope, 1);
      Instruction& last = all_.back();
      last.activation = epilogue.activation, last.alpha = epilogue.alpha, last.beta = epilogue.beta;
    }
    results_.push_back(a.out);
  }

  const Plan& plan_;
  const int64_t first_;
  std::vector<qops_tensor> results_;  // Each step's result. A float one's index is its slot.
  std::vector<Instruction> all_;
};

}  // namespace

void join_tails(Plan& plan) {
  find_lifetimes(plan);
  std::vector<Step> joined;
  const auto count = int64_t(plan.steps.size());
  for (int64_t i = 0; i < count;) {
    Tail tail(plan, i);
    const bool leads = plan.steps[i].kernel == Kernel::conv2d;
    while (leads && i + tail.steps() < count && tail.takes(plan.steps[i + tail.steps()])) continue;
    Step& step = joined.emplace_back(std::move(plan.steps[i]));
    step.tail = tail.instructions();
    step.args.tail = step.tail.data(), step.args.tail_length = int64_t(step.tail.size());
    step.args.out = tail.out();
    i += tail.steps();
  }
  plan.steps = std::move(joined);
}

}  // namespace qops
