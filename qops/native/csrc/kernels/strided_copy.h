// Copying a matrix of short runs of bytes between any two layouts.
#pragma once

#include <cstdint>

namespace qops::QOPS_BASE_ISA {

// Strides are in bytes.
struct Strided {
  uint8_t* data;
  int64_t row_stride, column_stride;
};

void strided_copy(Strided target, Strided source, int64_t rows, int64_t columns, int64_t bytes);

}  // namespace qops::QOPS_BASE_ISA

// A copy of the products alone has none of its own.
namespace qops::QOPS_ISA {
using QOPS_BASE_ISA::Strided, QOPS_BASE_ISA::strided_copy;
}
