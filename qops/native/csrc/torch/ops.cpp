// The CPU kernels of `torch.ops.qops`. A direct call of an op is a program of one node.
#include <array>
#include <mutex>
#include <utility>

#include "blob.h"
#include "qops_torch.h"
#include "schemas.h"
#include "session.h"

namespace qops::bridge {
namespace {

#define QOPS_TEXT(name, schema) Schema(#name "(" schema),
const Schema kSchemas[] = {
    QOPS_FOR_EACH_OP(QOPS_TEXT) Schema("_call(Tensor blob, Tensor[] tensors) -> Tensor"),
    Schema(
        "program(Tensor blob, Tensor[] tensors, SymInt[]? numbers, SymInt[] layouts) -> Tensor[]")};
constexpr size_t kLayerOps = std::size(kSchemas) - 2;

// The working buffers of one op call. A Python finalizer may make another call in the middle of
// one, so each call has its own.
struct Call {
  Session session;
  std::string node;
  std::vector<int64_t> layouts;
  std::string_view bad_dtype;
};

// Borrows this thread's spare `Call`, or makes one, so that repeated calls reuse its memory.
class Borrowed {
 public:
  Borrowed() : call_(spare() ? std::move(spare()) : std::make_unique<Call>()) {}
  ~Borrowed() {
    call_->session.clear(), call_->node.clear(), call_->layouts.clear(), call_->bad_dtype = {};
    spare() = std::move(call_);
  }
  Call* operator->() const { return call_.get(); }
  Call& operator*() const { return *call_; }

 private:
  static std::unique_ptr<Call>& spare() {
    thread_local std::unique_ptr<Call> call;
    return call;
  }

  std::unique_ptr<Call> call_;
};

// Visits a list's items and then frees the list. In PyTorch's stable ABI a boxed kernel owns all
// that is on its stack, and so must free each list, string and optional.
template <typename Visit>
void consume_list(uint64_t value, const Visit& visit) {
  auto* const list = reinterpret_cast<StableListOpaque*>(value);
  size_t size = 0;
  torch_list_size(list, &size);
  for (size_t i = 0; i < size; ++i) torch_list_get_item(list, i, &value), visit(value);
  torch_delete_list(list);
}

// Takes the value out of a non-empty optional, and frees the optional.
uint64_t unwrap(uint64_t optional) {
  return *std::unique_ptr<uint64_t>(reinterpret_cast<uint64_t*>(optional));
}

void write(std::string& bytes, Item::Tag tag, uint64_t word) {
  char item[9] = {char(tag)};
  std::memcpy(item + 1, &word, 8);
  bytes.append(item, sizeof item);
}

void write(std::string& bytes, std::string_view text) {
  write(bytes, Item::kText, text.size());
  bytes += text;
}

void write_node(std::string& bytes, std::string_view op, size_t arguments) {
  write(bytes, Item::kList, 2 + arguments), write(bytes, op), write(bytes, "");
}

// Serializes one boxed argument into `call.node`. A tensor becomes an input of the program.
void write_argument(Call& call, const Schema::Field& field, uint64_t value, bool is_optional,
                    bool is_list) {
  std::string& bytes = call.node;
  if (is_optional) {
    if (!value) return bytes.push_back(Item::kNone);
    value = unwrap(value);
  }
  if (is_list) {
    size_t size = 0;
    torch_list_size(reinterpret_cast<StableListOpaque*>(value), &size);
    write(bytes, Item::kList, size);
    consume_list(value, [&](uint64_t item) {
      write_argument(call, field, item, field.has_optional_items, false);
    });
  } else if (field.type == "float") {
    write(bytes, Item::kReal, value);
  } else if (field.type == "Tensor") {
    write(bytes, Item::kValue, call.session.inputs.size());
    call.session.add_tensor(value);
    if (call.session.inputs.back().dtype == QOPS_OTHER_DTYPE) call.bad_dtype = field.name;
  } else if (field.type == "str") {
    const char* text = "";
    torch_string_c_str(reinterpret_cast<StringOpaque*>(value), &text);
    write(bytes, text);
    torch_delete_string(reinterpret_cast<StringOpaque*>(value));
  } else if (field.type == "ScalarType") {
    write(bytes, Item::kInteger, dtype_from_torch(int32_t(value)));
  } else if (field.type == "MemoryFormat") {
    // A blob has 0 for contiguous and 1 for channels-last. Others become 2, which the ops reject.
    const bool is_last = int32_t(value) == aoti_torch_memory_format_channels_last();
    write(bytes, Item::kInteger,
          int32_t(value) == aoti_torch_memory_format_contiguous_format() ? 0 : 2 - is_last);
  } else {
    write(bytes, Item::kInteger, field.type == "bool" ? uint8_t(value) : value);
  }
}

// Runs a direct call of an op as a one-node program. Programs are cached by the serialized node
// followed by the inputs' dtypes.
void call_layer(const Schema& schema, uint64_t* stack) {
  const Borrowed call;
  write_node(call->node, schema.name, schema.fields.size());
  for (size_t i = 0; i < schema.fields.size(); ++i) {
    const Schema::Field& field = schema.fields[i];
    write_argument(*call, field, stack[i], field.is_optional, field.is_list);
  }
  if (!call->bad_dtype.empty())
    throw std::invalid_argument(std::string(call->bad_dtype) + " has an unsupported dtype");

  const std::vector<qops_value>& inputs = call->session.inputs;
  for (const qops_value& input : inputs) call->node += char(input.dtype);
  const auto write_blob = [&] {
    const Header header;
    std::string blob(reinterpret_cast<const char*>(&header), sizeof header);
    write(blob, Item::kList, inputs.size() + 1 + schema.results);
    for (const qops_value& input : inputs)
      write_node(blob, "input", 1), write(blob, Item::kInteger, input.dtype);
    blob.append(call->node, 0, call->node.size() - inputs.size());
    for (int i = 0; i < schema.results; ++i)
      write_node(blob, "output", 1), write(blob, Item::kValue, inputs.size() + i);
    blob.append(-blob.size() % 16, '\0');
    seal(reinterpret_cast<uint8_t*>(blob.data()), blob.size());
    return blob;
  };
  call->session.run(program_of_call(call->node, std::cref(write_blob)), nullptr);
  for (Tensor& result : call->session.results)
    *stack++ = reinterpret_cast<uint64_t>(result.release());
}

// The kernel of `qops::_call`, with which qops/ops/direct.py runs a stored one-node blob.
void call_blob(uint64_t* stack, uint64_t, uint64_t) {
  const Borrowed call;
  const Tensor blob(reinterpret_cast<AtenTensorOpaque*>(stack[0]));
  consume_list(stack[1], [&](uint64_t tensor) { call->session.add_tensor(tensor); });
  call->session.run(program_in(blob, describe(blob)), nullptr);
  stack[0] = reinterpret_cast<uint64_t>(call->session.results.at(0).release());
}

// The kernel of `qops::program`, which runs a whole region.
void call_program(uint64_t* stack, uint64_t, uint64_t) {
  const Borrowed call;
  Session& session = call->session;
  const Tensor blob(reinterpret_cast<AtenTensorOpaque*>(stack[0]));
  consume_list(stack[1], [&](uint64_t tensor) { session.add_tensor(tensor); });
  if (stack[2]) {
    consume_list(unwrap(stack[2]), [&](uint64_t number) { session.add_number(int64_t(number)); });
  }
  consume_list(stack[3], [&](uint64_t number) { call->layouts.push_back(int64_t(number)); });
  session.run(program_in(blob, describe(blob)), &call->layouts);

  StableListOpaque* list;
  check(torch_new_list_reserve_size(session.results.size(), &list));
  for (Tensor& result : session.results)
    torch_list_push_back(list, reinterpret_cast<uint64_t>(result.release()));
  stack[0] = reinterpret_cast<uint64_t>(list);
}

using BoxedKernel = void (*)(uint64_t*, uint64_t, uint64_t);

template <size_t... kIndex>
constexpr std::array<BoxedKernel, kLayerOps + 2> kernels(std::index_sequence<kIndex...>) {
  return {[](uint64_t* stack, uint64_t, uint64_t) { call_layer(kSchemas[kIndex], stack); }...,
          call_blob, call_program};
}

// Registers the CPU kernels. Deleting the returned library unregisters them.
TorchLibraryOpaque* implement() {
  TorchLibraryOpaque* library;
  check(aoti_torch_library_init_impl("qops", "CPU", __FILE__, __LINE__, &library));
  const Schema* schema = kSchemas;
  for (const BoxedKernel kernel : kernels(std::make_index_sequence<kLayerOps>())) {
    check(torch_library_impl(library, std::string(schema++->name).c_str(), kernel, kAbiVersion));
  }
  return library;
}

}  // namespace
}  // namespace qops::bridge

using namespace qops::bridge;

void qops_torch_register() {
  static std::once_flag once;
  std::call_once(once, [] {
    TorchLibraryOpaque* library;
    check(aoti_torch_library_init_fragment("qops", __FILE__, __LINE__, &library));
    for (const qops::Schema& schema : kSchemas) check(aoti_torch_library_def(library, schema.text));
    implement();
  });
}

// These entry points are called through ctypes. In that case Python has defined the ops already.
extern "C" {

// Registers the CPU kernels, or with `serves` false unregisters them.
QOPS_API void qops_torch_serve(bool serves) {
  static TorchLibraryOpaque* library;
  watch_storages();
  if (serves && !library) library = implement();
  if (!serves && library) aoti_torch_delete_library_object(std::exchange(library, nullptr));
}

// The text of schema `i`, or null past the last, so that a test can compare them with Python's.
QOPS_API const char* qops_torch_schema(size_t i) {
  return i < std::size(kSchemas) ? kSchemas[i].text : nullptr;
}
}
