// Copying a matrix of short runs of bytes between any two layouts.
#pragma once

#include <cstdint>

namespace qops::QOPS_BASE_ISA::products {

// Strides are in bytes.
struct Strided {
  uint8_t* data;
  int64_t row_stride, column_stride;
};

void strided_copy(Strided target, Strided source, int64_t rows, int64_t columns, int64_t bytes);

}  // namespace qops::QOPS_BASE_ISA::products

// The copy with short sums has none of its own.
namespace qops::QOPS_ISA::products {
using QOPS_BASE_ISA::products::Strided, QOPS_BASE_ISA::products::strided_copy;
}
