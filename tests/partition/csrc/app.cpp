// `app PROGRAM FOLDER` runs a program on FOLDER/input0, input1... at their largest sizes, and
// writes output0, output1... It prints the number of heap allocations in each call, on all threads.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <fstream>

static std::atomic<long> allocations;

// `new` ends in one of these, in every library of the process.
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return ++allocations, __libc_calloc(count, size); }
void* realloc(void* old, size_t size) { return ++allocations, __libc_realloc(old, size); }
void* aligned_alloc(size_t unit, size_t size) { return ++allocations, __libc_memalign(unit, size); }
int posix_memalign(void** result, size_t unit, size_t size) {
  return (*result = aligned_alloc(unit, size)) ? 0 : ENOMEM;
}
}

int main(int, char** arguments) {
  namespace et = executorch::extension;
  constexpr auto kOk = executorch::runtime::Error::Ok;
  const std::string folder = arguments[2];
  et::Module module(arguments[1]);
  const auto loaded = module.method("forward");
  if (!loaded.ok()) return 1;
  executorch::runtime::Method& method = **loaded;

  std::vector<et::TensorPtr> inputs;
  std::vector<std::string> original;
  for (size_t i = 0; i < method.inputs_size(); ++i) {
    const auto sizes = method.method_meta().input_tensor_meta(i)->sizes();
    inputs.push_back(et::empty({sizes.begin(), sizes.end()}, executorch::aten::ScalarType::Char));
    std::ifstream(folder + "/input" + std::to_string(i))
        .read(original.emplace_back(inputs[i]->nbytes(), 0).data(), inputs[i]->nbytes());
  }
  for (int call = 0; call < 20; ++call) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      // Calls take turns with small codes, for which x86 without VNNI has other kernels.
      char* codes = inputs[i]->mutable_data_ptr<char>();
      call % 2 ? void(original[i].copy(codes, original[i].size()))
               : void(std::fill_n(codes, original[i].size(), -128));
      if (method.set_input(*inputs[i], i) != kOk) return 1;
    }
    const long before = allocations;
    if (method.execute() != kOk) return 1;
    std::printf("%ld\n", allocations - before);
  }
  for (size_t i = 0; i < method.outputs_size(); ++i) {
    const auto& output = method.get_output(i).toTensor();
    std::ofstream(folder + "/output" + std::to_string(i))
        .write(output.const_data_ptr<char>(), output.nbytes());
  }
}
