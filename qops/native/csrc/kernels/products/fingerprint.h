// Looks up packed weights in their cache. A weight that may change is hashed on every run, at the
// speed at which memory is read, and that "fingerprint" tells whether its packed copy is stale.
#pragma once

#include "product.h"
#include "weight_cache.h"

namespace qops::QOPS_ISA::products {

// Whether the tensor's elements fill one range of memory with no gaps, in any order of dimensions.
bool is_dense(const qops_tensor& t);

// Whether the packed weights can be cached: there is a cache, all images share the weight, and the
// weight is either constant or dense, so that it can be hashed as one range.
bool is_cacheable(const Product& product);

// Implements `packed_copy`. The fingerprint guards against accidents, not attacks.
std::shared_ptr<void> find_packed(const Context& context, const Product& product,
                                  const Panels& panels, int format, int64_t bytes,
                                  const std::function<void(void*)>& fill);

// Returns the weight's packed copy from its cache, and calls `fill` to write it if it is missing or
// stale. `format` tells apart the ways of packing one weight. The result is null if the context
// only reserves memory.
template <typename Fill>
std::shared_ptr<void> packed_copy(const Context& context, const Product& product,
                                  const Panels& panels, int format, int64_t bytes,
                                  const Fill& fill) {
  return find_packed(context, product, panels, format, bytes, std::cref(fill));  // No allocation.
}

}  // namespace qops::QOPS_ISA::products
