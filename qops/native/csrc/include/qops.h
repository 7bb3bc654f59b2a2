// The C interface of the native kernels. qops/ops/kernels.py defines what each one computes.
//
// The caller checks shapes and parameters. Any tensor may have any non-negative strides, and `out`
// is not empty and overlaps no input. This interface is internal: it changes with the library.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QOPS_API __attribute__((visibility("default")))

typedef enum { QOPS_OK, QOPS_OUT_OF_MEMORY, QOPS_UNSUPPORTED_ISA } qops_status;

typedef enum { QOPS_PORTABLE, QOPS_AVX2, QOPS_AVX512, QOPS_AVX512_VNNI } qops_isa;

typedef enum {
  QOPS_INT8,
  QOPS_UINT8,
  QOPS_FLOAT32,
  QOPS_FLOAT64,
  QOPS_INT16,
  QOPS_INT32,
  QOPS_INT64
} qops_dtype;

typedef enum {
  QOPS_NONE,
  QOPS_RELU,
  QOPS_HARDTANH,
  QOPS_LEAKY_RELU,
  QOPS_PRELU,
  QOPS_SIGMOID,
  QOPS_HARDSIGMOID,
  QOPS_HARDSWISH,
  QOPS_SILU,
  QOPS_GELU,
  QOPS_GELU_TANH,
  QOPS_TANH
} qops_activation;

typedef enum { QOPS_NEAREST, QOPS_NEAREST_EXACT, QOPS_BILINEAR } qops_resize_mode;

typedef enum { QOPS_MAX, QOPS_AVG, QOPS_AVG_EXCLUDE_PAD } qops_reduction;

// Runs `work(argument)` on up to `threads` threads at once and waits. It has GOMP_parallel's
// signature, so that an OpenMP runtime's pool needs no adapter.
typedef void (*qops_thread_pool)(void (*work)(void*), void* argument, unsigned threads,
                                 unsigned flags);

typedef struct {
  qops_thread_pool pool;
  int32_t threads;
  qops_isa isa;
} qops_context;

// One number per channel, or `value` for all of them when `data` is null.
typedef struct {
  const void* data;
  int64_t stride;
  double value;
  qops_dtype dtype;
} qops_vector;

// An absent tensor has null `data`. One of three dimensions leaves the last size at 1.
typedef struct {
  void* data;
  int64_t sizes[4];
  int64_t strides[4];  // In elements.
  qops_vector scale;
  qops_vector zero_point;
  qops_dtype dtype;
  int32_t qmin, qmax;
} qops_tensor;

typedef struct {
  qops_tensor residual;
  qops_vector slope;
  qops_activation activation;
  float gain, alpha, beta;
} qops_epilogue;

typedef struct {
  int64_t size[2], stride[2], padding[2], dilation[2];
} qops_window;

// Holds one weight in the order that a kernel reads it, between calls, which may be concurrent.
// Each call checks the copy against the weight's content, so it is never stale.
typedef struct qops_weight_cache qops_weight_cache;

// Null when out of memory.
QOPS_API qops_weight_cache* qops_weight_cache_new(void);
QOPS_API void qops_weight_cache_delete(qops_weight_cache* cache);

typedef struct {
  qops_tensor x, out;
  int64_t factor;
} qops_pixel_shuffle_args, qops_pixel_unshuffle_args;

typedef struct {
  qops_tensor x, out;
  qops_epilogue epilogue;
  qops_resize_mode mode;
  int32_t align_corners;
  float steps[2];
} qops_upsample_args;

typedef struct {
  qops_tensor x, factor, out;
  qops_tensor slope;  // Stands in for the epilogue's, since a channel is no dimension here.
  qops_epilogue epilogue;
} qops_pointwise_args;

typedef struct {
  qops_tensor x, out;
  qops_window window;
  qops_reduction reduction;
} qops_pool2d_args;

typedef struct {
  qops_tensor x, out;
} qops_adaptive_avg_pool2d_args;

typedef struct {
  qops_tensor x, weight, out;
  qops_vector bias;
  qops_epilogue epilogue;
  qops_weight_cache* cache;  // May be null.
} qops_gemm_args;

typedef struct {
  qops_tensor x, weight, out;
  qops_vector bias;
  qops_epilogue epilogue;
  qops_window window;
  int64_t groups, shuffle;
  qops_weight_cache* cache;  // May be null.
} qops_conv2d_args;

// `gemm.x` is float, and its `qmin` and `qmax` are those of the codes that it is rounded to.
typedef struct {
  qops_gemm_args gemm;
  qops_dtype dtype;
  float eps;
  int32_t symmetric;
} qops_dynamic_gemm_args;

typedef struct {
  qops_tensor weight;
  qops_vector bias;
  qops_weight_cache* cache;  // May be null.
} qops_matrix;

typedef struct {
  qops_matrix input, state, projection;
  qops_tensor h, c, out;
} qops_direction;

typedef struct {
  qops_tensor x;
  qops_direction directions[2];
  int32_t direction_count;
} qops_lstm_layer_args;

#define QOPS_FOR_EACH_MOVEMENT(X) \
  X(pixel_shuffle) X(pixel_unshuffle) X(upsample) X(pointwise) X(pool2d) X(adaptive_avg_pool2d)
#define QOPS_FOR_EACH_PRODUCT(X) X(gemm) X(dynamic_gemm) X(lstm_layer) X(conv2d)
#define QOPS_FOR_EACH_KERNEL(X) QOPS_FOR_EACH_MOVEMENT(X) QOPS_FOR_EACH_PRODUCT(X)

#define QOPS_DECLARE(name) \
  QOPS_API qops_status qops_##name(const qops_context* context, const qops_##name##_args* args);
QOPS_FOR_EACH_KERNEL(QOPS_DECLARE)
#undef QOPS_DECLARE

// The widest instruction set that this processor runs. It runs all the earlier ones too.
QOPS_API qops_isa qops_best_isa(void);

#ifdef __cplusplus
}
#endif
