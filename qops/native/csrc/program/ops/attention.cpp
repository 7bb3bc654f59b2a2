#include <cfloat>
#include <cmath>

#include "builder.h"

namespace qops::ops {

void attention(Builder& b, const Node& node) {
  for (const char* name : {"query", "key", "value"}) {
    const View& each = b[node[name]];
    expect(holds_codes(each.dtype), name, " must be int8, uint8 or int16");
    expect(each.rank() == 4 && each.size(3) && each.size(3) <= kMaxHead, name,
           " must have 4 dimensions, the last from 1 to 256");
  }
  const Operand query = b.operand("query"), key = b.operand("key"), value = b.operand("value");
  const int64_t batch = query.size(0), heads = query.size(1), length = query.size(2);
  expect(key.size(0) == batch && key.size(1) && heads % key.size(1) == 0 && key.size(2) &&
             key.size(3) == query.size(3),
         "key does not fit query");
  expect(std::equal(key.sizes.begin(), key.sizes.end() - 1, value.sizes.begin()),
         "value does not fit key");
  expect(std::abs(node["scale"].real) <= FLT_MAX, "scale must be finite");
  expect(!node["memory_format"].integer, "memory_format must be contiguous");

  Args args;
  for (const int i : {0, 1}) {
    const char* name = i ? "mask" : "bias";
    if (!node[name]) continue;
    const View& mask = b[node[name]];
    const int64_t period = mask.rank() == 4 ? mask.size(0) : 1;
    const Sizes shape{period, heads, length, key.size(2)};
    expect(mask.dtype == QOPS_FLOAT32, name, " must be float32");
    expect((period ? batch % period == 0 : !batch) && mask.broadcasts_to(shape), name,
           " must broadcast to the scores");
    args.masks[i] = mask.expanded(shape).tensor();
  }
  const Operand out = b.out({batch, length, heads, value.size(3)}, default_order(4), false);
  args.x = query.tensor(), args.factor = key.tensor(), args.slope = value.tensor();
  args.out = out.with(out.permuted({0, 2, 1, 3})).tensor();
  // Set the row stride even if `length` is 1, when the view's own stride is arbitrary.
  args.out.strides[2] = heads * value.size(3);
  b.read_windows(args, batch * length);
  args.gains = b.floats("gains", heads * value.size(3), 1);
  args.score_scale = float(node["scale"].real), args.is_causal = node["is_causal"].integer;
  b.add(Kernel::attention, args, false);
}

}  // namespace qops::ops
