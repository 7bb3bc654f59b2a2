// One call of a program on PyTorch's tensors, threads and profiler.
#pragma once

#include "registry.h"

namespace qops::bridge {

qops_dtype dtype_from_torch(int32_t dtype);
qops_value describe(const Tensor& tensor);

// Holds the inputs and results of one call. Reusing a session after `clear` reuses its memory.
class Session {
 public:
  // Takes ownership of a tensor handle. All tensors must be added before any number.
  void add_tensor(uint64_t handle);
  void add_number(int64_t number) {
    inputs.push_back({nullptr, nullptr, nullptr, -1, {}, number, nullptr});
  }

  // Runs `program` and fills `results`. `layouts`, if given, lists each result's dtype, rank, sizes
  // and strides. These must match the program's, except for the strides of dimensions of size 1 and
  // of empty tensors.
  void run(const Program& program, const std::vector<int64_t>* layouts);
  void clear();

  std::vector<qops_value> inputs;
  std::vector<Tensor> results;

 private:
  std::vector<Tensor> tensors_;
  std::vector<std::shared_ptr<qops_weight_cache>> caches_;
  std::vector<void*> outputs_;
};

}  // namespace qops::bridge
