// qops's CPU ops for a C++ program that uses libtorch and has no Python. Link libqops_torch.so.
#pragma once

#include "qops.h"

#ifdef __cplusplus
extern "C" {
#endif

// Defines the ops. Call it before loading a package that uses them.
QOPS_API void qops_torch_register(void);

// Frees the programs and packed weights kept for the tensor at `data`, or for all if it is null.
QOPS_API void qops_torch_forget(const void* data);

#ifdef __cplusplus
}
#endif
