// Telling whether a packed copy of a weight is still right, at the speed at which memory is read.
#pragma once

#include "product.h"
#include "weight_cache.h"

namespace qops::QOPS_ISA::products {

// Whether there is a cache, and one weight that fills a range of memory.
bool is_cacheable(const Product& product);

// `format` tells apart the ways of packing. The fingerprint guards against accidents, not attacks.
PackedKey key_of(const qops_context& context, const Product& product, const Panels& panels,
                 int format);

}  // namespace qops::QOPS_ISA::products
