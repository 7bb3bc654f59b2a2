// Holding a pool's threads from layer to layer.
#pragma once

#include <functional>

#include "kernels.h"

namespace qops {

// Calls `lead(context)` as the pool's task 0. Until it returns, the other tasks wait for work that
// it shares. Nobody waits for a thread that has not joined in, so a busy or serial pool is safe.
void with_team(Context context, const std::function<void(const Context&)>& lead);

}  // namespace qops
