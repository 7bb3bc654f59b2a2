#include "program.h"

#include <algorithm>

#include "error.h"
#include "weight_cache.h"

namespace qops {
namespace {

const Op& op_named(const std::string& name) {
#define QOPS_ENTRY(name, schema) {Schema(#name "(" schema), "qops::" #name, ops::name},
  static const Op kOps[] = {QOPS_FOR_EACH_OP(QOPS_ENTRY) QOPS_FOR_EACH_LINK(QOPS_ENTRY)};
  for (const Op& op : kOps) {
    if (op.name == name) return op;
  }
  fail(QOPS_NEWER_BLOB, "the op ", name, " is unknown; update the qops runtime");
}

// The schema's default value, for a trailing argument that the blob leaves out.
Item fallback(const Schema::Field& field) {
  const std::string text(field.fallback);
  require(!text.empty(), field.name, " is missing");
  if (text == "None") return {};
  if (field.type == "float") return {Item::kReal, 0, std::stod(text)};
  return {Item::kInteger, field.type == "bool" ? text == "True" : std::stoll(text)};
}

bool has_type(const Program& program, const Item& item, std::string_view type) {
  if (item.tag == Item::kValue) {
    return uint64_t(item.integer) < program.dtypes.size() &&
           type == (program.dtypes[item.integer] == QOPS_OTHER_DTYPE ? "SymInt" : "Tensor");
  }
  if (type == "Tensor" || (type == "ScalarType" && uint64_t(item.integer) > QOPS_INT64))
    return false;
  return item.tag == (type == "float" ? Item::kReal : type == "str" ? Item::kText : Item::kInteger);
}

bool fits(const Program& program, const Item& item, const Schema::Field& field) {
  if (!item) return field.is_optional;
  if (!field.is_list) return has_type(program, item, field.type);
  return item.tag == Item::kList &&
         std::all_of(item.items.begin(), item.items.end(), [&](auto& each) {
           return each ? has_type(program, each, field.type) : field.has_optional_items;
         });
}

Node read_node(const Program& program, std::vector<Item> items) {
  require(items.size() >= 2 && items[0].tag == Item::kText, "a node has no op");
  Node node{&op_named(items[0].text), items[1].text, {}, int64_t(program.dtypes.size()), {}};
  const std::vector<Schema::Field>& fields = node.op->fields;
  if (items.size() - 2 > fields.size()) {
    fail(QOPS_NEWER_BLOB, node.op->name, " has an unknown argument; update the qops runtime");
  }
  for (size_t i = 0; i < fields.size(); ++i) {
    node.arguments.push_back(i + 2 < items.size() ? std::move(items[i + 2]) : fallback(fields[i]));
    require(fits(program, node.arguments[i], fields[i]), fields[i].name, " has the wrong type");
  }
  const Item* weights = node.find("weights");
  node.caches.resize(weights ? weights->items.size() : node.find("weight") != nullptr);
  for (auto& cache : node.caches) cache = std::make_shared<qops_weight_cache>();
  return node;
}

}  // namespace

const Item* Node::find(std::string_view name) const {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (op->fields[i].name == name) return &arguments[i];
  }
  return nullptr;
}

Program::Program(const uint8_t* blob, size_t size) {
  Contents contents = read_blob(blob, size);
  data = contents.data, data_size = contents.data_size;
  for (Item& item : contents.nodes) {
    const Node& node = nodes.emplace_back(read_node(*this, std::move(item.items)));
    check_arguments(*this, node);
    inputs += node.op->lower == ops::input || node.op->lower == ops::number;
    outputs += node.op->lower == ops::output;
    // A result has the dtype that the node names, or else that of `x`.
    const Item *named = node.find(node.find("dtype") ? "dtype" : "out_dtype"), *x = node.find("x");
    const qops_dtype dtype = named ? qops_dtype(named->integer)
                             : x   ? dtypes[x->integer]
                                   : QOPS_OTHER_DTYPE;
    dtypes.insert(dtypes.end(), node.op->results, dtype);
  }
}

}  // namespace qops
