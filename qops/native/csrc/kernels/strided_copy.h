// Copying a matrix of short runs of bytes between any two layouts.
#pragma once

#include <cstdint>

namespace qops::QOPS_BASE_ISA {

// Strides are in bytes.
struct Strided {
  uint8_t* data;
  int64_t row_stride, column_stride;
};

// Copies `rows` by `columns` elements of `bytes` bytes each.
void strided_copy(Strided target, Strided source, int64_t rows, int64_t columns, int64_t bytes);

}  // namespace qops::QOPS_BASE_ISA

// An ISA for which only the GEMM and convolution kernels are compiled uses its base ISA's version.
namespace qops::QOPS_ISA {
using QOPS_BASE_ISA::Strided, QOPS_BASE_ISA::strided_copy;
}
