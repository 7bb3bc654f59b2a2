// Copying a matrix of short runs of bytes between any two layouts.
#pragma once

#include <cstdint>

namespace qops::QOPS_ISA::products {

// Strides are in bytes.
struct Strided {
  uint8_t* data;
  int64_t row_stride, column_stride;
};

void strided_copy(Strided target, Strided source, int64_t rows, int64_t columns, int64_t bytes);

}  // namespace qops::QOPS_ISA::products
