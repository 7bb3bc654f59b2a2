// A program for inputs of one layout: kernel calls on views of buffers, and where those lie.
#pragma once

#include "program.h"
#include "view.h"

namespace qops {

struct Buffer {
  enum Kind { kInput, kOutput, kArena };

  Kind kind;
  int64_t index;  // Of an input or an output. In the arena, its offset in bytes.
  View whole;
  int64_t bytes = 0;
  bool is_frozen = false;
  int64_t first = -1, last = -1;  // The steps during which it must stay.
  int64_t window = -1;            // Which of its chain's windows it is, if it holds only a band.
};

// A dimension of a pointwise op beyond the kernel's four. Strides are in `tensors_of`'s order.
struct Loop {
  int64_t size, strides[5];
};

struct Step {
  const Node* node;
  Kernel kernel;
  Args args;
  bool is_local = false;  // Whether a few rows of its result depend on a few of its operands'.
  std::vector<Loop> loops = {};
  std::vector<Direction> directions = {};
  std::vector<Instruction> tail = {};  // What `args.tail` points to.
};

inline bool is_present(const qops_tensor& t) { return t.data || t.place.buffer >= 0; }

// The tensors of a pointwise step, with its result first.
template <typename A>
auto tensors_of(A& args) {
  return std::array{&args.out, &args.x, &args.factor, &args.slope, &args.epilogue.residual};
}

// Calls `visit` with each tensor and vector, all of which have `data` and a `place`.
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

// Steps that take turns on a band of rows, or on a few whole images, before going on to the next.
struct Chain {
  // A value that only the chain uses never exists whole. Its buffer holds the rows of one band, and
  // `halo` keeps those of them that the next band needs.
  struct Window {
    int64_t buffer, halo, row_bytes;
    int64_t first_step, last_step;
    std::vector<Rows> held;  // In each band.
  };

  int64_t begin, end;                         // Its steps.
  int64_t images = 1;                         // That it works on at once.
  std::vector<std::vector<Rows>> bands = {};  // The rows that each step computes.
  std::vector<Window> windows = {};
};

struct Plan {
  // The steps of `program`, with every value whole and no place in the arena yet.
  Plan(const Program& program, const qops_options& options, const qops_value* inputs);

  const Program& program;
  qops_options options;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Chain> chains;
  std::vector<View> outputs;
  std::vector<std::vector<uint8_t>> kept;  // Tables and numbers that steps point to.
  int64_t arena_bytes = 0;
  bool needs_team = false;
};

// The rows of `x` that these rows of a step's result read. Either may reach beyond its image.
Rows rows_read(const Step& step, Rows rows);

// The rest of reshaping, in this order.
void join_tails(Plan& plan);
void find_lifetimes(Plan& plan);
void form_chains(Plan& plan);
void lay_out_arena(Plan& plan);
void pack_weights(const Plan& plan, const qops_value* inputs);

void run(const Plan& plan, const qops_value* inputs, void* const* outputs,
         const qops_observer* observer);

}  // namespace qops
