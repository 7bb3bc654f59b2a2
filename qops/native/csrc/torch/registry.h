// Process-wide caches of programs and packed weights, which outlast a call.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "qops.h"
#include "stable_abi.h"

namespace qops::bridge {

using Program = std::shared_ptr<qops_program>;

// Throws the exception for a failed `status`, with the message of `qops_error`.
void raise_unless_ok(qops_status status);

// The cached program for a direct call of an op. `key` identifies the call, and `write_blob` is
// called only on a cache miss.
Program program_of_call(const std::string& key, const std::function<std::string()>& write_blob);

// The program in a blob tensor, and the cache of a weight's packed copies, each looked up by the
// tensor's address. Under Python, an entry is dropped when the tensor's storage is freed.
Program program_in(const Tensor& blob, const qops_value& bytes);
std::shared_ptr<qops_weight_cache> cache_for(const Tensor& weight, const void* data);

// Says that Python is present, and can report freed storages through the op `qops::_watch`.
void watch_storages();

}  // namespace qops::bridge
