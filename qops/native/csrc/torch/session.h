// One call of a program on PyTorch's tensors, threads and profiler.
#pragma once

#include "registry.h"

namespace qops::bridge {

qops_dtype dtype_from_torch(int32_t dtype);
qops_value describe(const Tensor& tensor);

// Its lists keep their memory from call to call.
class Session {
 public:
  // Every tensor comes before any number.
  void add_tensor(uint64_t handle);
  void add_number(int64_t number) {
    inputs.push_back({nullptr, nullptr, nullptr, -1, {}, number, nullptr});
  }

  // Fills `results`. `layouts` may give each one's dtype, rank, sizes and strides, which must then
  // be the program's, wherever a stride is ever stepped along.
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
