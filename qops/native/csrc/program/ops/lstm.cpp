#include "builder.h"

namespace qops::ops {

void lstm(Builder& b, const Node& node) {
  const View &h0 = b[node["h"]], &c0 = b[node["c"]];
  expect(b[node["x"]].rank() == 3 && h0.rank() == 3 && c0.rank() == 3,
         "x, h and c must have 3 dimensions");
  const Order time_major = node["batch_first"].integer ? Order{1, 0, 2} : Order{0, 1, 2};
  View x = b[node["x"]].permuted(time_major);
  const int64_t directions = node["bidirectional"].integer ? 2 : 1, count = h0.size(0);
  const int64_t batch = x.size(1), outputs = h0.size(2), cells = c0.size(2);
  expect(x.size(2) && outputs && count && count % directions == 0 && h0.size(1) == batch,
         "h does not fit x");
  expect(c0.size(0) == count && c0.size(1) == batch && cells >= outputs, "c does not fit h");
  const Item &weights = node["weights"], &biases = node["biases"];
  expect(int64_t(weights.items.size()) == count * (outputs == cells ? 2 : 3),
         "weights holds the wrong number of matrices");
  expect(biases.items.empty() || int64_t(biases.items.size()) == 2 * count,
         "biases holds the wrong number of vectors");

  // Eager PyTorch's result is time-major in memory, even with `batch_first`.
  const auto floats = [](const Sizes& shape) {
    return View::dense(shape, QOPS_FLOAT32, {0, 1, 2});
  };
  const Sizes shape{x.size(0), batch, directions * outputs};
  const View last = b.result(floats(shape).permuted(time_major), false).permuted(time_major);
  const View h = b.result(floats(h0.sizes), false, 1), c = b.result(floats(c0.sizes), false, 2);
  add_pointwise(b, plain(h), plain(h0));
  add_pointwise(b, plain(c), plain(c0));

  size_t next = 0;
  const auto matrix = [&](int64_t rows, int64_t columns, int64_t bias) {
    const size_t i = next++;
    expect(b[weights[i]].sizes == Sizes{rows, columns} && columns <= kMaxReduction,
           "weights has a matrix of the wrong shape");
    Matrix result{b[weights[i]].tensor(), {}, node.caches[i].get()};
    result.weight.scale = b.vector("scales", node["scales"][i], rows);
    result.weight.zero_point = b.vector("zero_points", node["zero_points"][i], rows);
    if (bias >= 0 && !biases.items.empty()) result.bias = b.vector("biases", biases[bias], rows);
    return result;
  };
  const auto state = [](const View& all, int64_t i) {
    return all.sliced(0, i, 1).permuted({1, 2, 0}).tensor();
  };
  for (int64_t first = 0; first < count; first += directions) {
    const View out = first + directions == count ? last : b.temporary(shape, QOPS_FLOAT32);
    std::vector<Direction> layer;
    for (int64_t i = first; i < first + directions; ++i) {
      layer.push_back({matrix(4 * cells, x.size(2), 2 * i), matrix(4 * cells, outputs, 2 * i + 1),
                       outputs == cells ? Matrix{} : matrix(outputs, cells, -1), state(h, i),
                       state(c, i), out.sliced(2, (i - first) * outputs, outputs).tensor()});
    }
    Args args;
    args.x = x.tensor(), args.out = out.tensor(), args.direction_count = directions;
    if (Step* step = b.add(Kernel::lstm_layer, args, false)) step->directions = layer;
    x = out;
  }
}

}  // namespace qops::ops
