// Holds a pool's threads for a whole run, so that they need not be woken again for each layer.
#pragma once

#include <functional>

#include "kernels.h"

namespace qops {

// Calls `lead(context)` as the pool's task 0. Until it returns, the other tasks spin and take part
// in its calls of `share`. Nobody waits for a thread that has not joined in, so a busy or serial
// pool cannot deadlock.
void with_team(Context context, const std::function<void(const Context&)>& lead);

}  // namespace qops
