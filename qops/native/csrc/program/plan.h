// A plan is a program specialized for given input layouts: a list of kernel calls (steps) on views
// of buffers, and the place of each buffer in memory.
#pragma once

#include "program.h"
#include "view.h"

namespace qops {

// The memory behind one or more views: an input, an output, or an intermediate value in the arena.
struct Buffer {
  enum Kind { kInput, kOutput, kArena };

  Kind kind;
  int64_t index;  // The number of the input or output, or the byte offset in the arena.
  View whole;
  int64_t bytes = 0;
  // Whether this is an input that never changes, so that as a weight it is packed only once.
  bool is_frozen = false;
  int64_t first = -1, last = -1;  // Its lifetime, as inclusive step indices.
  int64_t window = -1;            // Its index in `Chain::windows`, if it holds only a band.
};

// An outer loop around the pointwise kernel, which itself handles four dimensions. The strides are
// those of the tensors in `tensors_of`, in that order.
struct Loop {
  int64_t size, strides[5];
};

// One kernel call. Its tensors hold places in buffers, which each run turns into addresses.
struct Step {
  const Node* node;
  Kernel kernel;
  Args args;
  // Whether each output row depends on only a few input rows, so that the step can run in bands.
  bool is_local = false;
  bool only_checks = false;  // It calls `check_values` on `args.x`, and no kernel.
  std::vector<Loop> loops = {};
  // The one or two directions of an LSTM layer.
  std::vector<Direction> directions = {};
  std::vector<Instruction> tail = {};  // Fused pointwise ops. `args.tail` points here.
};

inline bool is_present(const qops_tensor& t) { return t.data || t.place.buffer >= 0; }

// The tensors of a pointwise step, with its result first.
template <typename A>
auto tensors_of(A& args) {
  return std::array{&args.out, &args.x, &args.factor, &args.slope, &args.epilogue.residual};
}

// The `for_each_place` overloads visit each tensor and per-channel vector that their argument
// refers to. Both kinds have the fields `data` and `place`.
template <typename Visit>
void for_each_place(qops_tensor& tensor, const Visit& visit) {
  visit(tensor), visit(tensor.scale), visit(tensor.zero_point);
}

template <typename Visit>
void for_each_place(Matrix& matrix, const Visit& visit) {
  for_each_place(matrix.weight, visit), visit(matrix.bias);
}

template <typename Visit>
void for_each_place(Args& args, Direction* directions, const Visit& visit) {
  for_each_image(args, [&](qops_tensor& image, bool) { for_each_place(image, visit); });
  for (qops_tensor& mask : args.masks) visit(mask);
  for_each_place(args, visit), visit(args.epilogue.slope);
  visit(args.norm_weight), visit(args.gains);
  for (Direction* d = directions; d < directions + args.direction_count; ++d) {
    for (Matrix* matrix : {&d->input, &d->state, &d->projection}) for_each_place(*matrix, visit);
    visit(d->h), visit(d->c), visit(d->out);
  }
}

struct Rows {
  int64_t begin = 0, end = 0;

  int64_t count() const { return end > begin ? end - begin : 0; }
};

// Consecutive steps that run depth-first: all of them process one band of rows, or a few whole
// images, before any goes on to the next. bands.cpp forms the chains.
struct Chain {
  // A sliding window over a value that only the chain uses, and that so never exists whole.
  // `buffer` holds the rows of one band, and the buffer `halo` saves those that the next band needs
  // again.
  struct Window {
    int64_t buffer, halo, row_bytes;
    int64_t first_step, last_step;
    std::vector<Rows> held;  // The rows that `buffer` holds during each band.
  };

  int64_t begin, end;                         // The half-open range of its steps.
  int64_t images = 1;                         // Images of the batch processed at once.
  std::vector<std::vector<Rows>> bands = {};  // The rows to compute, by band and then step.
  std::vector<Window> windows = {};
};

struct Plan {
  // Lowers `program` to steps. Bands and arena offsets are left to the passes declared below.
  Plan(const Program& program, const qops_options& options, const qops_value* inputs);

  const Program& program;
  qops_options options;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Chain> chains;
  std::vector<View> outputs;
  std::vector<std::vector<uint8_t>> kept;  // Tables and numbers that steps point to.
  int64_t arena_bytes = 0;
  // Whether a run holds the pool's threads from layer to layer (see team.h).
  bool needs_team = false;
};

// The rows of a step's input `x` that it reads to compute `rows` of its result. Either range may
// reach beyond its image.
Rows rows_read(const Step& step, Rows rows);

// Fails with the message of the `checked` node if a value of the flat `x` is outside its limits.
void check_values(const Node& node, const qops_tensor& x);

// The passes that complete a new plan, in the order in which they run.
void join_tails(Plan& plan);
void find_lifetimes(Plan& plan);
void form_chains(Plan& plan);
void lay_out_arena(Plan& plan);
void pack_weights(const Plan& plan, const qops_value* inputs);

void run(const Plan& plan, const qops_value* inputs, void* const* outputs,
         const qops_observer* observer);

}  // namespace qops
