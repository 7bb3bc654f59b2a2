// The interface between a program and the CPU kernels. The files of qops/ops define what each
// kernel computes, and docs/glossary.md has the words. A "code" is a stored quantized integer,
// and a "product" is a GEMM or a convolution.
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

// A strided view with its quantization parameters. An absent tensor has null `data`. A tensor of
// three dimensions leaves the last size at 1.
struct qops_tensor {
  void* data = nullptr;
  int64_t sizes[4] = {};
  int64_t strides[4] = {};  // In elements.
  qops_vector scale = {}, zero_point = {};
  qops_dtype dtype = QOPS_INT8;
  int32_t qmin = 0, qmax = 0;
  qops_place place = {};
};

// What a kernel applies to its values before it quantizes them:
// `activation(value * gain + residual)`. See `activate` in epilogue.h for the meaning of `slope`,
// `alpha` and `beta`.
struct qops_epilogue {
  qops_tensor residual = {};
  qops_vector slope = {};
  qops_activation activation = QOPS_NONE;
  float gain = 1, alpha = 0, beta = 0;
  bool has_slope = false;
  const uint8_t* table = nullptr;  // For the lookup op: the result for each bit pattern of x.
};

// The sliding window of a convolution or a pool. Each pair is {height, width}.
struct qops_window {
  int64_t size[2] = {1, 1}, stride[2] = {1, 1}, padding[2] = {}, dilation[2] = {1, 1};
};

namespace qops {

// The weight and bias of a GEMM or convolution, and the cache of the weight's packed copies.
struct Matrix {
  qops_tensor weight = {};
  qops_vector bias = {};
  qops_weight_cache* cache = nullptr;
  // Points to a hash that identifies the weight's content, which is 0 until a kernel needs it. A
  // layer that runs in bands of rows computes the hash once for all of them.
  uint64_t* fingerprint = nullptr;
  bool is_constant = false;
};

// The weights, states and output of one direction of an LSTM layer.
struct Direction {
  Matrix input, state, projection;
  qops_tensor h, c, out;
};

// One instruction of a convolution's tail: the pointwise ops that are fused after its epilogue and
// work on its float values.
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

// The limits of a tail. A slot keeps one intermediate result for later instructions.
constexpr int kMostSlots = 10;
constexpr int kMostInstructions = 8 * kMostSlots;

// The arguments of any kernel. Each kernel reads only the fields that concern it.
struct Args : Matrix {
  qops_tensor x = {}, out = {};
  qops_epilogue epilogue = {};

  // pointwise, which multiplies `x` by `factor`. It has no notion of a channel axis, so it takes
  // the epilogue's per-channel slopes as the broadcast tensor `slope`.
  qops_tensor factor = {}, slope = {};

  // conv2d and pool2d. A shuffle's factor is `shuffle`, and an unshuffle's is the window's stride.
  qops_window window = {};
  int64_t groups = 1, shuffle = 1;
  qops_reduction reduction = QOPS_MAX;
  // A pool's padding below the image. `window.padding[0]` is the padding above, which is smaller
  // for a band of rows that starts further down.
  int64_t bottom_padding = 0;

  // conv2d, which runs these instructions before it stores `out`.
  Instruction* tail = nullptr;
  int64_t tail_length = 0;

  // upsample. `steps` holds the source pixels per output pixel, down and across. When it runs on a
  // band of rows, `x` and `out` start at `first_x_row` and `first_out_row` of the whole images.
  qops_resize_mode mode = QOPS_NEAREST;
  bool align_corners = false;
  float steps[2] = {};
  int64_t first_x_row = 0, first_out_row = 0;

  // grid_sample, whose grid is `factor`. It also reads `mode` and `align_corners`.
  qops_grid_padding grid_padding = QOPS_ZEROS;

  // dynamic_gemm, which quantizes the floats of `factor` into the buffer `x`. If `per_row`, `x` has
  // one extra row, and `slope` is a buffer for each row's sums, scale and zero point.
  float eps = 0;
  bool symmetric = false, per_row = false;

  // The norms, which normalize `x + factor` and multiply each channel of the result by `gains`.
  // They also read `bias`, `groups` and `eps`.
  qops_vector norm_weight = {}, gains = {};
  bool rms = false;

  // attention, whose query is `x`, key `factor` and value `slope`. It also reads `gains`.
  qops_tensor masks[2] = {qops_tensor{}, qops_tensor{}};
  float score_scale = 1;
  bool is_causal = false;

  // layer_norm and attention: how the result's rows are permuted (see row_windows.h). All zeros
  // keep the rows in their order.
  int64_t windows[8] = {};

  // lstm_layer
  const Direction* directions = nullptr;
  int64_t direction_count = 0;
};

// Calls `visit(tensor, is_written)` on each tensor that must be sliced along with the result when
// only some of the result's rows are computed. Some of these tensors may be absent.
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

// Why a kernel is called. Before the first run, a product with constant weights is called twice
// without inputs. `kPack` packs the weights for the method that it expects to pick. `kReserve`
// reserves memory for the packing that inputs with another distribution would need.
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

// How to run a kernel: on which threads, for what purpose and by which method.
struct Context {
  qops_thread_pool pool = nullptr;
  int32_t threads = 1;
  Team* team = nullptr;  // The pool's threads, if the caller keeps them waiting between kernels.
  Purpose purpose = Purpose::kRun;
  Method forced = kAnyMethod;  // Overrides the cost model wherever it applies and is exact.
  Method* used = nullptr;      // If not null, receives the method that the kernel chose.

  void report(Method method) const {
    if (used) *used = method;
  }
};

// Calls `work(argument, member)` on the calling thread and on other threads, where `member` is the
// thread's index. A thread of a `Team` that arrives after the caller has finished is left out.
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
