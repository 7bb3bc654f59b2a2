// The part of PyTorch's stable C interface that the ops use, as of version 2.11. It is declared
// here so that building needs no PyTorch. A test compiles it together with PyTorch's own headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>

struct AtenTensorOpaque;
struct AtenRecordFunctionOpaque;
struct C10IValueOpaque;
struct IValueMapOpaque;
struct StableListOpaque;
struct StringOpaque;
class TorchLibraryOpaque;

extern "C" {
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t aoti_torch_dtype_int16();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_memory_format_contiguous_format();
int32_t aoti_torch_memory_format_channels_last();

// The functions below return 0 on success.
int32_t aoti_torch_get_dim(AtenTensorOpaque*, int64_t*);
int32_t aoti_torch_get_sizes(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_strides(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_dtype(AtenTensorOpaque*, int32_t*);
int32_t torch_get_const_data_ptr(AtenTensorOpaque*, const void**);
int32_t aoti_torch_new_tensor_handle(AtenTensorOpaque*, AtenTensorOpaque**);
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque*);
int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides,
                                 int32_t dtype, int32_t device, int32_t index, AtenTensorOpaque**);

int32_t torch_new_list_reserve_size(size_t, StableListOpaque**);
int32_t torch_list_size(StableListOpaque*, size_t*);
int32_t torch_list_get_item(StableListOpaque*, size_t, uint64_t*);
int32_t torch_list_push_back(StableListOpaque*, uint64_t);
int32_t torch_delete_list(StableListOpaque*);
int32_t torch_string_c_str(StringOpaque*, const char**);
int32_t torch_delete_string(StringOpaque*);

int32_t aoti_torch_library_init_fragment(const char* space, const char* file, uint32_t line,
                                         TorchLibraryOpaque**);
int32_t aoti_torch_library_init_impl(const char* space, const char* key, const char* file,
                                     uint32_t line, TorchLibraryOpaque**);
int32_t aoti_torch_library_def(TorchLibraryOpaque*, const char* schema);
int32_t torch_library_impl(TorchLibraryOpaque*, const char* name,
                           void (*)(uint64_t*, uint64_t, uint64_t), uint64_t version);
int32_t aoti_torch_delete_library_object(TorchLibraryOpaque*);
int32_t torch_call_dispatcher(const char* name, const char* overload, uint64_t* stack,
                              uint64_t version);

int32_t torch_get_num_threads(uint32_t*);
int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain,
                           void (*)(int64_t, int64_t, void*), void*);
int32_t aoti_record_function_start(const char* name, IValueMapOpaque*, C10IValueOpaque* const*,
                                   uint64_t, AtenRecordFunctionOpaque**);
int32_t aoti_record_function_end(AtenRecordFunctionOpaque*);
}

namespace qops::bridge {

constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

// Throws if a call into PyTorch failed. PyTorch has already logged the reason.
inline void check(int32_t status) {
  if (status) throw std::runtime_error("a call from qops into PyTorch failed");
}

struct DeleteTensor {
  void operator()(AtenTensorOpaque* tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
using Tensor = std::unique_ptr<AtenTensorOpaque, DeleteTensor>;

}  // namespace qops::bridge
