// The C interface that runs a region of int8 layers on the CPU, with no PyTorch. `qops_create`
// reads a serialized graph (a blob) into a program, `qops_reshape` makes a plan from that program
// for given input shapes, and `qops_run` executes the plan.
//
// Any function may be called from several threads at once, even on the same program or plan. This
// interface serves the PyTorch ops and the ExecuTorch delegate, and may change between releases.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "qops_dtype.h"

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(_WIN32)
#define QOPS_API __attribute__((visibility("default")))
#elif defined(QOPS_EXPORTS)
#define QOPS_API __declspec(dllexport)
#else
#define QOPS_API
#endif

typedef enum {
  QOPS_OK,
  QOPS_BAD_BLOB,
  QOPS_NEWER_BLOB,
  QOPS_BAD_ARGUMENT,
  QOPS_OUT_OF_MEMORY
} qops_status;

typedef struct qops_program qops_program;
typedef struct qops_plan qops_plan;

// Holds the packed copies of a weight that may change between runs. Each run hashes the weight, and
// repacks it if it has changed.
typedef struct qops_weight_cache qops_weight_cache;

// A tensor, or an integer if `rank` is -1. Strides are in elements, and not negative.
typedef struct {
  void* data;
  const int64_t *sizes, *strides;
  int32_t rank;
  qops_dtype dtype;
  int64_t integer;
  qops_weight_cache* cache;  // For a weight input. If null, the program's cache is used.
} qops_value;

// A thread pool calls `task(argument, i)` for each `i` below `count`, and returns when all are
// done. Task 0 must be able to start before any other has ended, since the others may wait for it.
// They may run at the same time as task 0 or after it.
typedef void (*qops_thread_pool)(void (*task)(void*, int32_t), void* argument, int32_t count);

typedef struct {
  qops_thread_pool pool;  // May be null for one thread.
  int32_t threads;
  int32_t max_isa;  // The highest instruction set to use, or -1 for the best available.
  // The target size of a band: the rows of a large image that pass through several layers at a
  // time, to stay in cache. 0 picks the default.
  int64_t band_bytes;
  // Forces this kernel (see `qops_kernel_name`) on every convolution or matrix product that
  // supports it. 0 picks the fastest.
  int32_t kernel;
} qops_options;

// Profiling callbacks for each layer's start and end, called on the thread of task 0. A layer that
// runs in bands is reported once for each band.
typedef struct {
  void (*start)(void* self, const char* op, const char* module);
  void (*end)(void* self, int32_t kernel);
  void* self;
} qops_observer;

// The names of the instruction sets, and of the kernels for convolutions and matrix products. Both
// are numbered from 0, and a number past the last gives null.
QOPS_API const char* qops_isa_name(int32_t isa);
QOPS_API const char* qops_kernel_name(int32_t kernel);

// The best instruction set that this processor supports, numbered `most` or lower. -1 sets no
// limit.
QOPS_API int32_t qops_best_isa(int32_t most);

// The error message of the last call that failed on this thread.
QOPS_API const char* qops_error(void);

// Reads and checks a blob, which must be aligned to 8 bytes and outlive the program and its plans.
QOPS_API qops_status qops_create(const void* blob, size_t size, qops_program** program);
QOPS_API void qops_delete(qops_program* program);

// Makes a plan: works out shapes, kernels, bands and memory for inputs of these layouts, and packs
// the constant weights. A program caches its last few plans, so asking again only compares the
// layouts. Pass each plan to `qops_release` when done with it.
QOPS_API qops_status qops_reshape(qops_program* program, const qops_options* options,
                                  const qops_value* inputs, int32_t count, const qops_plan** plan);
QOPS_API void qops_release(const qops_plan* plan);

QOPS_API int32_t qops_input_count(const qops_program* program);
QOPS_API int32_t qops_output_count(const qops_program* program);
// Whether this input is a weight that may change, so that a run may use its `cache`.
QOPS_API int32_t qops_is_weight(const qops_plan* plan, int32_t input);
// The layout in which a run writes each output.
QOPS_API const qops_value* qops_outputs(const qops_plan* plan);
// The size of the arena, which holds all intermediate values. Runs on one thread share one arena.
QOPS_API int64_t qops_arena_bytes(const qops_plan* plan);

// Runs a plan. Only the `data` and `cache` fields of the inputs are read. No output may overlap
// another output or an input, and `observer` may be null. A run allocates nothing on a thread that
// made the plan or has run it before, unless a weight has changed.
QOPS_API qops_status qops_run(const qops_plan* plan, const qops_value* inputs, void* const* outputs,
                              const qops_observer* observer);

// Returns null when out of memory.
QOPS_API qops_weight_cache* qops_weight_cache_new(void);
QOPS_API void qops_weight_cache_delete(qops_weight_cache* cache);

#ifdef __cplusplus
}
#endif
