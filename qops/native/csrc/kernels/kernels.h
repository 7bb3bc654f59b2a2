// What a program asks of the kernels. Each file of qops/ops defines what each one computes.
//
// The caller checks shapes and parameters. Any tensor may have any non-negative strides, and `out`
// is not empty and overlaps no input.
#pragma once

#include "generated_kernels.h"
#include "qops.h"

// Where data lies before its address is known: `offset` bytes into one of a plan's buffers.
struct qops_place {
  int64_t buffer = -1, offset = 0;
};

// One number per channel, or `value` for all of them when `data` is null.
struct qops_vector {
  const void* data = nullptr;
  int64_t stride = 0;
  double value = 0;
  qops_dtype dtype = QOPS_INT8;
  qops_place place = {};
};

// An absent tensor has null `data`. One of three dimensions leaves the last size at 1.
struct qops_tensor {
  void* data = nullptr;
  int64_t sizes[4] = {};
  int64_t strides[4] = {};  // In elements.
  qops_vector scale = {}, zero_point = {};
  qops_dtype dtype = QOPS_INT8;
  int32_t qmin = 0, qmax = 0;
  qops_place place = {};
};

struct qops_epilogue {
  qops_tensor residual = {};
  qops_vector slope = {};
  qops_activation activation = QOPS_NONE;
  float gain = 1, alpha = 0, beta = 0;
  bool has_slope = false;
  const uint8_t* table = nullptr;  // Of a lookup: the result for each stored byte.
};

struct qops_window {
  int64_t size[2] = {1, 1}, stride[2] = {1, 1}, padding[2] = {}, dilation[2] = {1, 1};
};

namespace qops {

// The weight of a product, and where its packed copies are kept.
struct Matrix {
  qops_tensor weight = {};
  qops_vector bias = {};
  qops_weight_cache* cache = nullptr;
  // Of the weight's content, or 0 until a kernel needs it. The bands of a layer share it.
  uint64_t* fingerprint = nullptr;
  bool is_constant = false;
};

struct Direction {
  Matrix input, state, projection;
  qops_tensor h, c, out;
};

// One step of a convolution's tail: float arithmetic on the values that its epilogue gives.
//
// The operand is `tensor`, which has the result's shape, or else `slot`, which an earlier store has
// filled, or else `number`. An activation's operand is its slope. A store leaves the values as is.
struct Instruction {
  enum Kind { kLoad, kMultiply, kAdd, kActivate, kStore };

  Kind kind;
  qops_tensor tensor = {};
  int32_t slot = -1;
  float number = 1;
  qops_activation activation = QOPS_NONE;
  float alpha = 0, beta = 0;
};

constexpr int kMostSlots = 10;
constexpr int kMostInstructions = 8 * kMostSlots;

// One call of any kernel, which reads the fields that concern it.
struct Args : Matrix {
  qops_tensor x = {}, out = {};
  qops_epilogue epilogue = {};

  // pointwise. Its slope stands in for the epilogue's, since a channel is no dimension there.
  qops_tensor factor = {}, slope = {};

  // conv2d and pool2d. A shuffle's factor is `shuffle`, and an unshuffle's is the window's stride.
  qops_window window = {};
  int64_t groups = 1, shuffle = 1;
  qops_reduction reduction = QOPS_MAX;
  int64_t bottom_padding = 0;  // Of a pool, whose band may have less at its top.

  // conv2d, which runs these before it stores `out`.
  Instruction* tail = nullptr;
  int64_t tail_length = 0;

  // upsample. In a band, `x` and `out` start at these rows of the whole images.
  qops_resize_mode mode = QOPS_NEAREST;
  bool align_corners = false;
  float steps[2] = {};
  int64_t first_x_row = 0, first_out_row = 0;

  // grid_sample, whose grid is `factor`. It also reads `mode` and `align_corners`.
  qops_grid_padding grid_padding = QOPS_ZEROS;

  // dynamic_gemm, which rounds the floats of `factor` into `x`. If `per_row`, `x` has one more row,
  // and `slope` has room for each row's sums and two more floats.
  float eps = 0;
  bool symmetric = false, per_row = false;

  // The norms, whose addend is `factor`. They also read `bias`, `groups` and `eps`.
  qops_vector norm_weight = {}, gains = {};
  bool rms = false;

  // attention, whose query is `x`, key `factor` and value `slope`. It also reads `gains`.
  qops_tensor masks[2] = {qops_tensor{}, qops_tensor{}};
  float score_scale = 1;
  bool is_causal = false;

  // layer_norm and attention. Zeros keep the rows in their order.
  int64_t windows[8] = {};

  // lstm_layer
  const Direction* directions = nullptr;
  int64_t direction_count = 0;
};

// Calls `visit(tensor, is_written)` with the tensors whose rows follow those of the result. Some
// may be absent.
template <typename A, typename Visit>
void for_each_image(A& args, const Visit& visit) {
  visit(args.out, true), visit(args.x, false), visit(args.factor, false), visit(args.slope, false);
  visit(args.epilogue.residual, false);
  for (Instruction* each = args.tail; each < args.tail + args.tail_length; ++each) {
    visit(each->tensor, each->kind == Instruction::kStore);
  }
}

// The source position of row or column `i` of an upsample.
inline float source_position(const Args& args, int axis, int64_t i) {
  const float centre = args.mode == QOPS_NEAREST || args.align_corners ? 0.0f : 0.5f;
  const float position = (float(i) + centre) * args.steps[axis];
  if (args.mode < QOPS_BILINEAR) return position;
  return position > centre || args.mode == QOPS_BICUBIC ? position - centre : 0.0f;
}

class Team;

// Before any run, a product is called twice with constant weights and nothing else. It packs them
// for the kernel that it expects to pick, and then reserves room for the one that other codes
// would.
enum class Purpose { kRun, kPack, kReserve };

// The ways to compute a product, as profiles name them.
#define QOPS_FOR_EACH_METHOD(X)   \
  X(kAnyMethod, "")               \
  X(kTiles, "tiles")              \
  X(kMatrixUnit, "matrix_unit")   \
  X(kShortSums, "short_sums")     \
  X(kCentredSums, "centred_sums") \
  X(kWinograd, "winograd")        \
  X(kDepthwise, "depthwise")      \
  X(kShortRows, "short_rows")     \
  X(kFewRowsMethod, "few_rows")   \
  X(kOneColumn, "one_column")
#define QOPS_LIST(method, name) method,
enum Method : int32_t { QOPS_FOR_EACH_METHOD(QOPS_LIST) };
#undef QOPS_LIST

struct Context {
  qops_thread_pool pool = nullptr;
  int32_t threads = 1;
  Team* team = nullptr;  // The pool's threads, if they are held already.
  Purpose purpose = Purpose::kRun;
  Method forced = kAnyMethod;  // Taken wherever it applies and is exact, whatever it costs.
  Method* used = nullptr;

  void report(Method method) const {
    if (used) *used = method;
  }
};

// Calls `work(argument, member)` on the calling thread, and on any others that come in time.
void share(const Context& context, void (*work)(void*, int32_t), void* argument);

#define QOPS_FOR_EACH_KERNEL(X) QOPS_FOR_EACH_MOVEMENT(X) QOPS_FOR_EACH_PRODUCT(X)

#define QOPS_LIST(name) name,
enum class Kernel { QOPS_FOR_EACH_KERNEL(QOPS_LIST) };
#undef QOPS_LIST

#define QOPS_COUNT(name) +1
using KernelTable = void (*const[QOPS_FOR_EACH_KERNEL(QOPS_COUNT)])(const Context&, const Args&);
#undef QOPS_COUNT

// Calls the copy of `kernel` that was compiled for `isa`. It may throw `std::bad_alloc`.
void launch(Kernel kernel, int32_t isa, const Context& context, const Args& args);

}  // namespace qops
