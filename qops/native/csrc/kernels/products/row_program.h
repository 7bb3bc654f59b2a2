// Float arithmetic on a product's sums, given as a list of steps. The values of one row stay in
// registers from its first step to its last, so a chain of ops makes one pass over memory.
#pragma once

#include "kernels.h"
#include "requantize.h"

namespace qops::QOPS_ISA::products {

// Rows of kVectorBytes elements, `stride` bytes apart.
struct RowPlace {
  uint8_t* data;
  int64_t stride;
};

// Rows of sums that lie side by side. They are int32 unless `are_floats`.
//
// Each has an entry for every lane in each of the `tables`, which are `length` floats apart. The
// first row's entries start at `offset`, and the channels repeat after `period` entries.
struct SumRows {
  const uint32_t* sums;
  bool are_floats;
  int64_t count;
  const float* tables;
  int64_t length, period, offset;

  QOPS_INLINE void advance() {
    sums += kVectorBytes, offset += kVectorBytes;
    offset -= offset >= period ? period : 0;
  }

  QOPS_INLINE const float* entries(int64_t table) const { return tables + table * length + offset; }

  // The row's values: its sums times the first table, plus the second.
  QOPS_INLINE void read(Floats (&x)[4]) const {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) x[v] = load<Floats>(sums + v * kLanes);
    if (!are_floats) {
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) x[v] = to_floats(Ints(x[v]));
    }
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) {
      x[v] = multiply_add(x[v], load<Floats>(entries(0) + v * kLanes),
                          load<Floats>(entries(1) + v * kLanes));
    }
  }
};

// An instruction whose operand is at `place`, or else in `table`. Codes are scaled by that table.
struct RowStep {
  Instruction::Kind kind;
  qops_dtype dtype;
  const RowPlace* place;
  int64_t table;
  qops_activation activation;
  float alpha, beta;
  Dequantizer dequantize;
  Quantizer quantize;
};

void run_rows(SumRows rows, const RowStep* steps, int64_t count);

}  // namespace qops::QOPS_ISA::products
