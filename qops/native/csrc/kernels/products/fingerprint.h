// Telling whether a packed copy of a weight is still right, at the speed at which memory is read.
#pragma once

#include "product.h"
#include "weight_cache.h"

namespace qops::QOPS_ISA::products {

// Whether it fills a range of memory.
bool is_dense(const qops_tensor& t);

// Whether there is a cache, and one weight that is constant or dense.
bool is_cacheable(const Product& product);

// `format` tells apart the ways of packing. The fingerprint guards against accidents, not attacks.
std::shared_ptr<void> find_packed(const Context& context, const Product& product,
                                  const Panels& panels, int format, int64_t bytes,
                                  const std::function<void(void*)>& fill);

// The weight's copy in its cache, which `fill` writes if it is missing or stale. It is null if the
// context only reserves memory.
template <typename Fill>
std::shared_ptr<void> packed_copy(const Context& context, const Product& product,
                                  const Panels& panels, int format, int64_t bytes,
                                  const Fill& fill) {
  return find_packed(context, product, panels, format, bytes, std::cref(fill));  // No allocation.
}

}  // namespace qops::QOPS_ISA::products
