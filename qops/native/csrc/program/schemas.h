// The ops' schemas, in PyTorch's notation, and their parser. A blob lists a node's arguments in the
// order of its schema.
#pragma once

#include <string_view>
#include <vector>

#include "generated_ops.h"

namespace qops {

// clang-format off
// Links are the nodes that only connect other nodes: inputs, constants, outputs, views and
// checks. They exist only in programs, whereas QOPS_FOR_EACH_OP lists `torch.ops.qops`.
#define QOPS_FOR_EACH_LINK(X)                                                                      \
  X(input, "ScalarType dtype, bool frozen=False, int[]? sizes=None, int[]? dim_order=None) "       \
           "-> Tensor")                                                                            \
  X(number, ") -> SymInt")                                                                         \
  X(constant, "ScalarType dtype, int[] sizes, int[] dim_order, int offset) -> Tensor")             \
  X(output, "Tensor x, int[]? dim_order=None, int[]? sizes=None) -> ()")                           \
  X(slice, "Tensor x, int dim, SymInt start, SymInt length, int step) -> Tensor")                  \
  X(permute, "Tensor x, int[] dims) -> Tensor")                                                    \
  X(view, "Tensor x, SymInt[] shape) -> Tensor")                                                   \
  X(expand, "Tensor x, SymInt[] shape) -> Tensor")                                                 \
  X(checked, "Tensor x, float low, float high, str fault) -> Tensor")
// clang-format on

struct Schema {
  struct Field {
    // `type` omits any `?` and `[]`. `fallback` is the text of the default value, or empty.
    std::string_view type, name, fallback;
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
