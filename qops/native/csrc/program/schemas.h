// What a node of each op holds, in PyTorch's notation. Blobs list a node's arguments in this order.
#pragma once

#include <string_view>
#include <vector>

namespace qops {

#define QOPS_AFFINE(x)                                                              \
  "float " x "_scale, int " x "_zero_point, Tensor? " x "_scale_tensor, Tensor? " x \
  "_zero_point_tensor, "
#define QOPS_X "Tensor x, " QOPS_AFFINE("x")
#define QOPS_WEIGHT "Tensor weight, " QOPS_AFFINE("weight") "Tensor? bias, "
#define QOPS_EPILOGUE                                                            \
  "str activation, float gain, float alpha, float beta, Tensor? slope, Tensor? " \
  "residual, " QOPS_AFFINE("residual")
#define QOPS_NORM                        \
  QOPS_X "Tensor? addend, " QOPS_AFFINE( \
      "addend") "Tensor? weight, Tensor? bias, Tensor? gains, float eps, "
#define QOPS_RESULT                                                 \
  "ScalarType out_dtype, int out_qmin, int out_qmax, " QOPS_AFFINE( \
      "out") "MemoryFormat? memory_format"
#define QOPS_OUT QOPS_RESULT ") -> Tensor"

// clang-format off
// These are `torch.ops.qops`. A test holds them to the schemas that Python defines.
#define QOPS_FOR_EACH_OP(X)                                                                        \
  X(pixel_shuffle, QOPS_X "int factor, " QOPS_OUT)                                                 \
  X(pixel_unshuffle, QOPS_X "int factor, " QOPS_OUT)                                               \
  X(upsample, QOPS_X "str mode, SymInt[]? size, float[]? scale_factors, bool align_corners, "      \
              QOPS_EPILOGUE QOPS_OUT)                                                              \
  X(pointwise, QOPS_X "Tensor? factor, " QOPS_AFFINE("factor") QOPS_EPILOGUE QOPS_OUT)             \
  X(pool2d, QOPS_X "str reduction, int[] kernel_size, int[] stride, int[] padding, "               \
            "int[] dilation, bool ceil_mode, " QOPS_OUT)                                           \
  X(adaptive_avg_pool2d, QOPS_X "SymInt[] size, " QOPS_OUT)                                        \
  X(adaptive_max_pool2d, QOPS_X "SymInt[] size, " QOPS_OUT)                                        \
  X(cat, "Tensor[] parts, float[] scales, int[] zero_points, str[] modes, SymInt[] sizes, "        \
         "float[] scale_factors, bool[] align_corners, int dim, " QOPS_OUT)                        \
  X(conv2d, QOPS_X QOPS_WEIGHT "int[] stride, int[] padding, int[] dilation, int groups, "         \
            "int shuffle, " QOPS_EPILOGUE QOPS_OUT)                                                \
  X(gemm, QOPS_X QOPS_WEIGHT QOPS_EPILOGUE QOPS_OUT)                                               \
  X(dynamic_gemm, "Tensor x, ScalarType x_dtype, int x_qmin, int x_qmax, float eps, "              \
                  "bool symmetric, " QOPS_WEIGHT QOPS_EPILOGUE QOPS_RESULT                         \
                  ", bool per_row=False) -> Tensor")                                               \
  X(layer_norm, QOPS_NORM "bool rms, SymInt[]? windows, " QOPS_EPILOGUE QOPS_OUT)                                     \
  X(group_norm, QOPS_NORM "int groups, " QOPS_EPILOGUE QOPS_OUT)                                   \
  X(attention, "Tensor query, " QOPS_AFFINE("query") "Tensor key, " QOPS_AFFINE("key")             \
               "Tensor value, " QOPS_AFFINE("value") "float scale, Tensor? bias, Tensor? mask, "   \
               "bool is_causal, Tensor? gains, SymInt[]? windows, " QOPS_OUT)                                         \
  X(pad, QOPS_X "SymInt[] amounts, str mode, float value, " QOPS_OUT)                              \
  X(lookup, "Tensor codes, int[] table, " QOPS_OUT)                                                \
  X(lstm, "Tensor x, Tensor h, Tensor c, Tensor[] weights, Tensor[] scales, "                      \
          "Tensor?[] zero_points, Tensor[] biases, bool bidirectional, bool batch_first) "         \
          "-> (Tensor, Tensor, Tensor)")

// These exist in programs alone.
#define QOPS_FOR_EACH_LINK(X)                                                                      \
  X(input, "ScalarType dtype, bool frozen=False, int[]? sizes=None, int[]? dim_order=None) "       \
           "-> Tensor")                                                                            \
  X(number, ") -> SymInt")                                                                         \
  X(constant, "ScalarType dtype, int[] sizes, int[] dim_order, int offset) -> Tensor")             \
  X(output, "Tensor x, int[]? dim_order=None, int[]? sizes=None) -> ()")                           \
  X(slice, "Tensor x, int dim, SymInt start, SymInt length, int step) -> Tensor")                  \
  X(permute, "Tensor x, int[] dims) -> Tensor")                                                    \
  X(view, "Tensor x, SymInt[] shape) -> Tensor")                                                   \
  X(expand, "Tensor x, SymInt[] shape) -> Tensor")
// clang-format on

struct Schema {
  struct Field {
    std::string_view type, name, fallback;  // The type is less its `?` and `[]`.
    bool is_list, is_optional, has_optional_items;
  };

  explicit Schema(const char* text) : text(text) {
    std::string_view rest = text;
    const auto take = [](std::string_view& from, std::string_view end) {
      const std::string_view taken = from.substr(0, from.find(end));
      from.remove_prefix(std::min(from.size(), taken.size() + end.size()));
      return taken;
    };
    name = take(rest, "(");
    for (std::string_view list = take(rest, ") -> "); !list.empty();) {
      std::string_view field = take(list, ", ");
      const std::string_view type = take(field, " "), key = take(field, "=");
      fields.push_back({type.substr(0, type.find_first_of("?[")), key, field,
                        type.find('[') != type.npos, type.back() == '?',
                        type.find("?[") != type.npos});
    }
    for (; rest != "()" && !rest.empty(); take(rest, ", ")) ++results;
  }

  const char* text;
  std::string_view name;
  std::vector<Field> fields;
  int results = 0;
};

}  // namespace qops
