// Runs a region of int8 layers on the CPU, with no PyTorch: create, reshape, run.
//
// Any function may be called from several threads at once, on one program or plan too. This
// interface serves the PyTorch ops and the ExecuTorch delegate, and changes with the library.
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

// Keeps the packed copies of a weight that may change. Each run checks them against the weight.
typedef struct qops_weight_cache qops_weight_cache;

// A tensor, or an integer if `rank` is -1. Strides are in elements, and not negative.
typedef struct {
  void* data;
  const int64_t *sizes, *strides;
  int32_t rank;
  qops_dtype dtype;
  int64_t integer;
  qops_weight_cache* cache;  // For an input that is a weight. If null, the program's own serves.
} qops_value;

// Calls `task(argument, i)` for each `i` below `count` and waits. Task 0 must not have to wait
// until another has ended. The others may run at the same time or after it.
typedef void (*qops_thread_pool)(void (*task)(void*, int32_t), void* argument, int32_t count);

typedef struct {
  qops_thread_pool pool;  // May be null for one thread.
  int32_t threads;
  int32_t max_isa;     // Or -1 for the best.
  int64_t band_bytes;  // About the size of a band of the largest image. 0 is the default.
  int32_t kernel;      // To take for each product that allows it. 0 picks the fastest.
} qops_options;

// Is told of each layer's start and end, on the thread of task 0. A layer that runs in bands starts
// once for each band.
typedef struct {
  void (*start)(void* self, const char* op, const char* module);
  void (*end)(void* self, int32_t kernel);
  void* self;
} qops_observer;

// Instruction sets and the products' kernels are numbered from 0. Past the last, the name is null.
QOPS_API const char* qops_isa_name(int32_t isa);
QOPS_API const char* qops_kernel_name(int32_t kernel);

// The last instruction set up to `most` that this processor runs, or with -1 the last of all.
QOPS_API int32_t qops_best_isa(int32_t most);

// Why this thread's last call failed.
QOPS_API const char* qops_error(void);

// Reads and checks a blob, which must be aligned to 8 bytes and outlive the program and its plans.
QOPS_API qops_status qops_create(const void* blob, size_t size, qops_program** program);
QOPS_API void qops_delete(qops_program* program);

// Works out shapes, kernels, bands and memory for inputs of these layouts, and packs the constant
// weights. A program remembers its last few plans, so asking again only compares the layouts.
QOPS_API qops_status qops_reshape(qops_program* program, const qops_options* options,
                                  const qops_value* inputs, int32_t count, const qops_plan** plan);
QOPS_API void qops_release(const qops_plan* plan);

QOPS_API int32_t qops_input_count(const qops_program* program);
QOPS_API int32_t qops_output_count(const qops_program* program);
// Whether a run may want the `cache` of this input.
QOPS_API int32_t qops_is_weight(const qops_plan* plan, int32_t input);
// The layout in which a run writes each output.
QOPS_API const qops_value* qops_outputs(const qops_plan* plan);
// The memory for all values but the inputs and outputs. A thread's runs share it.
QOPS_API int64_t qops_arena_bytes(const qops_plan* plan);

// Reads only `data` and `cache` of the inputs. No output may overlap another, or an input.
// It allocates nothing on a thread that made the plan or has run it, unless a weight has changed.
QOPS_API qops_status qops_run(const qops_plan* plan, const qops_value* inputs, void* const* outputs,
                              const qops_observer* observer);

// Null when out of memory.
QOPS_API qops_weight_cache* qops_weight_cache_new(void);
QOPS_API void qops_weight_cache_delete(qops_weight_cache* cache);

#ifdef __cplusplus
}
#endif
