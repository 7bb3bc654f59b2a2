#include "registry.h"

#include <atomic>
#include <unordered_map>

#include "blob.h"
#include "lock.h"
#include "qops_torch.h"

namespace qops::bridge {
namespace {

// A table that reaches this many entries is cleared.
constexpr size_t kMostEntries = 4096;

struct Loaded {
  Header header;
  Program program;
};

struct Tables {
  std::unordered_map<std::string, Program> calls;
  std::unordered_map<const void*, Loaded> blobs;
  std::unordered_map<const void*, std::shared_ptr<qops_weight_cache>> weights;
};

// Never destroyed, since a daemon thread may be in a call when the process ends.
Tables& tables = *new Tables;
std::atomic<bool> is_watching{false};

template <typename Table, typename Key>
typename Table::mapped_type find(const Table& table, const Key& key) {
  const Lock lock;
  const auto found = table.find(key);
  return found == table.end() ? typename Table::mapped_type() : found->second;
}

template <typename Table, typename Key>
void keep(Table& table, const Key& key, const typename Table::mapped_type& value) {
  const Lock lock;
  if (table.size() >= kMostEntries) table.clear();
  table[key] = value;
}

// Asks Python, if it is there, to call `qops_torch_forget` when the tensor's storage is freed.
void watch(const Tensor& tensor) {
  if (!is_watching) return;
  AtenTensorOpaque* handle;
  check(aoti_torch_new_tensor_handle(tensor.get(), &handle));
  auto stack = reinterpret_cast<uint64_t>(handle);
  check(torch_call_dispatcher("qops::_watch", "", &stack, kAbiVersion));
}

}  // namespace

void raise_unless_ok(qops_status status) {
  if (status == QOPS_OUT_OF_MEMORY) throw std::runtime_error(qops_error());
  if (status) throw std::invalid_argument(qops_error());
}

Program program_of_call(const std::string& key, const std::function<std::string()>& write_blob) {
  if (Program known = find(tables.calls, key)) return known;
  const auto blob = std::make_shared<std::string>(write_blob());
  qops_program* created;
  raise_unless_ok(qops_create(blob->data(), blob->size(), &created));
  const Program program(created, [blob](qops_program* each) { qops_delete(each); });
  keep(tables.calls, key, program);
  return program;
}

Program program_in(const Tensor& blob, const qops_value& bytes) {
  if (bytes.dtype != QOPS_UINT8 || bytes.rank != 1 || bytes.strides[0] != 1) {
    throw std::invalid_argument("blob must be a contiguous vector of uint8");
  }
  // Compare the header, with its checksum, in case another blob now lies at the same address.
  Loaded loaded = find(tables.blobs, bytes.data);
  if (loaded.program && bytes.sizes[0] == loaded.header.length &&
      !std::memcmp(bytes.data, &loaded.header, sizeof(Header))) {
    return loaded.program;
  }
  qops_program* created;
  raise_unless_ok(qops_create(bytes.data, bytes.sizes[0], &created));
  loaded.program = Program(created, qops_delete);
  std::memcpy(&loaded.header, bytes.data, sizeof(Header));
  watch(blob);
  keep(tables.blobs, bytes.data, loaded);
  return loaded.program;
}

std::shared_ptr<qops_weight_cache> cache_for(const Tensor& weight, const void* data) {
  if (auto known = find(tables.weights, data)) return known;
  const std::shared_ptr<qops_weight_cache> cache(qops_weight_cache_new(), qops_weight_cache_delete);
  watch(weight);
  keep(tables.weights, data, cache);
  return cache;
}

void watch_storages() { is_watching = true; }

}  // namespace qops::bridge

void qops_torch_forget(const void* data) {
  using qops::bridge::tables;
  const qops::Lock lock;
  if (!data) tables = {};
  tables.blobs.erase(data), tables.weights.erase(data);
}
