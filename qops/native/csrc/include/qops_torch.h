// qops's CPU ops for a C++ program that uses libtorch and has no Python. Link libqops_torch.so.
#pragma once

#include "qops.h"

#ifdef __cplusplus
extern "C" {
#endif

// Registers the ops with PyTorch. Call this before loading a package that uses them.
QOPS_API void qops_torch_register(void);

// Frees the program or packed weights cached for the tensor at `data`. Null frees all caches.
QOPS_API void qops_torch_forget(const void* data);

#ifdef __cplusplus
}
#endif
