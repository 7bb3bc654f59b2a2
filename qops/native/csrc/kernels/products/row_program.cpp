#include "row_program.h"

#include "bytes.h"
#include "epilogue.h"

namespace qops::QOPS_ISA::products {
namespace {

QOPS_INLINE void read(const RowStep& step, const uint8_t* source, const float* scales,
                      Floats (&y)[4]) {
  if (__builtin_expect(step.dtype == QOPS_FLOAT32, 1)) {
    return for_each_vector<4>([&](int v) { y[v] = load<Floats>(source + v * kVectorBytes); });
  }
  for_each_vector<4>([&](int v) {
    y[v] = step.dtype == QOPS_INT16 ? step.dequantize.wide_steps(source + 2 * v * kLanes)
                                    : step.dequantize.steps(widen_bytes(source + v * kLanes));
    y[v] *= load<Floats>(scales + v * kLanes);
  });
}

QOPS_INLINE void write(const RowStep& step, uint8_t* target, const Floats (&x)[4]) {
  if (step.dtype == QOPS_FLOAT32) {
    return for_each_vector<4>([&](int v) { store(target + v * kVectorBytes, x[v]); });
  }
  const Quantizer quantize = step.quantize;
  Ints codes[4];
  for_each_vector<4>([&](int v) { codes[v] = quantize(x[v]); });
  if (step.dtype == QOPS_INT16) {
    narrow_to_shorts(target, codes[0], codes[1]);
    return narrow_to_shorts(target + kVectorBytes, codes[2], codes[3]);
  }
  const uint8_t flip = step.dtype == QOPS_INT8 ? 0x80 : 0;
  for_each_vector<4>([&](int v) { codes[v] += flip; });
  store(target, saturate(codes) ^ flip);
}

}  // namespace

void run_rows(SumRows rows, const RowStep* steps, int64_t count) {
  for (int64_t row = 0; row < rows.count; ++row, rows.advance()) {
    Floats x[4], y[4];
    rows.read(x);
    for (const RowStep* step = steps; step < steps + count; ++step) {
      const float* entries = rows.entries(step->table);
      uint8_t* const operand = step->place
                                   ? step->place->data + row * step->place->stride
                                   : reinterpret_cast<uint8_t*>(const_cast<float*>(entries));
      if (step->kind == Instruction::kStore) {
        write(*step, operand, x);
      } else if (step->kind == Instruction::kActivate) {
        activate(*step, x, [&](int v) { return load<Floats>(operand + v * kVectorBytes); });
      } else {
        read(*step, operand, entries, y);
        if (step->kind == Instruction::kAdd) {
          for_each_vector<4>([&](int v) { x[v] += y[v]; });
        } else if (step->kind == Instruction::kMultiply) {
          for_each_vector<4>([&](int v) { x[v] *= y[v]; });
        } else {
          for_each_vector<4>([&](int v) { x[v] = y[v]; });
        }
      }
    }
  }
}

}  // namespace qops::QOPS_ISA::products
