// The general epilogue: an interpreter that runs a list of float operations on a product's sums. A
// row stays in registers from the first step to the last, so a chain of ops is one pass over
// memory.
#pragma once

#include "kernels.h"
#include "requantize.h"

namespace qops::QOPS_ISA::products {

// Where a step's operand lies: rows of kVectorBytes elements each, `stride` bytes apart.
struct RowPlace {
  uint8_t* data;
  int64_t stride;
};

// `count` consecutive rows of kVectorBytes sums each. The sums are int32 unless `are_floats`.
//
// `tables` holds per-channel parameters, with one table every `length` floats. The current row's
// entries start at `offset` in each table, and the channels repeat after `period` entries.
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

  // Reads the current row: its sums times the scales (table 0), plus the biases (table 1).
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

// One operation on a row. Its operand is at `place`, or in table number `table` if `place` is null.
// If the operand is quantized, that table holds its scales.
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

// Runs the `count` steps on each of the rows.
void run_rows(SumRows rows, const RowStep* steps, int64_t count);

}  // namespace qops::QOPS_ISA::products
