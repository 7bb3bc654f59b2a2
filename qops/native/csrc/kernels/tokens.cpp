// The epilogue of a dynamic GEMM with per-token quantization, where each row of the input has its
// own scale and zero point.
#include "epilogue_writer.h"
#include "parallel.h"
#include "row_buffer.h"

namespace qops::QOPS_ISA {

// `sums` holds the GEMM's float results, computed with a scale of 1 and a zero point of `qmin`.
// Each row is followed in memory by its true scale, and by its true zero point minus `qmin`. An
// extra last row holds the sum of each channel's weights, which is needed to correct for the zero
// points.
void finish_tokens(const Context& context, const Args& args, const qops_tensor& sums) {
  const qops_tensor &out = args.out, &residual = args.epilogue.residual;
  const int64_t m = out.sizes[1], n = out.sizes[2], room = round_up(n, kVectorBytes);
  const auto dense = [&](const qops_vector& vector) {
    float* values = scratch<float>(room);
    for (int64_t i = 0; i < room; ++i) values[i] = i < n ? float(element(vector, i)) : 0;
    return values;
  };
  const auto row_of = [&](int64_t row) {
    return reinterpret_cast<float*>(address(sums, 0, row, 0));
  };
  const float *bias = dense(args.bias), *totals = dense({row_of(m), 1, 0, QOPS_FLOAT32});
  const float* slopes = args.epilogue.has_slope ? dense(args.epilogue.slope) : nullptr;
  const EpilogueWriter finish(1, INFINITY, args.epilogue, out);
  parallel_for(context, m, ceil_div(kGrainElements, n), [&](int64_t begin, int64_t end) {
    RowBuffer own(sums), added(residual), result(out);
    for (int64_t row = begin; row < end; ++row) {
      const Floats scale = splat(row_of(row)[n]), offset = splat(-row_of(row)[n + 1]);
      const uint8_t* raw = own.read(0, row);
      finish(n, {result.place(0, row), added.read(0, row), slopes}, [&](int64_t i) {
        const Quad a = Quad::at(raw, i), b = Quad::at(totals, i), c = Quad::at(bias, i);
        return Quad::of(
            [&](int k) { return multiply_add(multiply_add(b[k], offset, a[k]), scale, c[k]); });
      });
      result.write(0, row);
    }
  });
}

}  // namespace qops::QOPS_ISA
