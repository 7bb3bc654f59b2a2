// The programs and packed weights that outlast a call.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "qops.h"
#include "stable_abi.h"

namespace qops::bridge {

using Program = std::shared_ptr<qops_program>;

// Throws what `status` stands for.
void raise_unless_ok(qops_status status);

// Of a direct call. `key` tells it from all others, and `write_blob` is called if it is new.
Program program_of_call(const std::string& key, const std::function<std::string()>& write_blob);

// These two are kept for as long as the tensor's storage lives, where Python is there to tell.
Program program_in(const Tensor& blob, const qops_value& bytes);
std::shared_ptr<qops_weight_cache> cache_for(const Tensor& weight, const void* data);

void watch_storages();

}  // namespace qops::bridge
