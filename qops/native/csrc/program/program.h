// A program is a blob after parsing and checking: a list of nodes, independent of input shapes. The
// nodes' results are called values, and are numbered in order from 0.
#pragma once

#include <memory>

#include "blob.h"
#include "kernels.h"
#include "schemas.h"

namespace qops {

// The index of `text` in `names`, or `kCount` if it is not there.
template <size_t kCount>
size_t index_in(const char* const (&names)[kCount], const Item& text) {
  size_t i = 0;
  while (i < kCount && text.text != names[i]) ++i;
  return i;
}

constexpr int64_t element_size(qops_dtype dtype) { return kElementSizes[dtype]; }
constexpr bool holds_bytes(qops_dtype dtype) { return dtype == QOPS_INT8 || dtype == QOPS_UINT8; }
constexpr bool holds_codes(qops_dtype dtype) { return holds_bytes(dtype) || dtype == QOPS_INT16; }

class Builder;
struct Node;

struct Op : Schema {
  const char* label;
  void (*lower)(Builder&, const Node&);  // Works out the node's results and adds its steps.
};

#define QOPS_DECLARE_OP(name, schema) void name(Builder& builder, const Node& node);
namespace ops {
QOPS_FOR_EACH_OP(QOPS_DECLARE_OP)
QOPS_FOR_EACH_LINK(QOPS_DECLARE_OP)
}  // namespace ops

struct Node {
  // The argument called `name`, or null if the op has none. Arguments are stored in schema order,
  // so callers index the pointer to reach those that follow, such as a tensor's scale.
  const Item* find(std::string_view name) const;
  const Item& operator[](std::string_view name) const { return *find(name); }

  const Op* op;
  std::string module;
  std::vector<Item> arguments;
  int64_t result;                                          // The first value that it defines.
  std::vector<std::shared_ptr<qops_weight_cache>> caches;  // One for each weight.
};

struct Program {
  Program(const uint8_t* blob, size_t size);

  std::vector<Node> nodes;
  std::vector<qops_dtype> dtypes;  // Each value's dtype. An integer has QOPS_OTHER_DTYPE.
  int32_t inputs = 0, outputs = 0;
  const uint8_t* data;
  size_t data_size;
};

// Checks all of a node's arguments that do not depend on sizes.
void check_arguments(const Program& program, const Node& node);

}  // namespace qops
