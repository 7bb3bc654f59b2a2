// A program as it is created: a checked list of nodes, of which each defines the next values.
#pragma once

#include <memory>

#include "blob.h"
#include "kernels.h"
#include "schemas.h"

namespace qops {

// `kCount` if the text is none of the names.
template <size_t kCount>
size_t index_in(const char* const (&names)[kCount], const Item& text) {
  size_t i = 0;
  while (i < kCount && text.text != names[i]) ++i;
  return i;
}

constexpr int64_t element_size(qops_dtype dtype) { return kElementSizes[dtype]; }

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
  // Null if the op has no such argument. Those that follow it in the schema follow it here.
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
  std::vector<qops_dtype> dtypes;  // Of each value. A number has QOPS_OTHER_DTYPE.
  int32_t inputs = 0, outputs = 0;
  const uint8_t* data;
  size_t data_size;
};

// Checks all of a node's arguments that do not depend on sizes.
void check_arguments(const Program& program, const Node& node);

}  // namespace qops
