// One layer of an LSTM. The sequences of a batch are independent, so each thread takes a few of
// them through all time steps and never waits for another thread.
#include <optional>

#include "epilogue.h"
#include "parallel.h"
#include "row_product.h"

namespace qops::QOPS_ISA {

using namespace products;

namespace {

using Values = PackedMatrix::Values;

struct Weights {
  PackedMatrix input, state;
  std::optional<PackedMatrix> projection;

  Weights(const Context& context, const Direction& direction, int64_t batch)
      : input(context, direction.input, true, RoundedRows::kMost),
        state(context, direction.state, true, batch) {
    if (direction.projection.weight.data)
      projection.emplace(context, direction.projection, false, batch);
  }
};

float* floats_at(const qops_tensor& t, int64_t i, int64_t j = 0) {
  return reinterpret_cast<float*>(address(t, i, j, 0));
}

// Rows of floats that are padded to whole panels.
class Buffer {
 public:
  Buffer(int64_t rows, int64_t length)
      : length_(length), pitch_(round_up(length, kPanel)), floats_(scratch<float>(rows * pitch_)) {
    std::fill_n(floats_, rows * pitch_, 0.0f);
  }

  float* operator[](int64_t row) const { return &floats_[row * pitch_]; }
  FloatRow row(int64_t row) const { return {(*this)[row], length_}; }
  void read(int64_t row, const float* source) { std::copy_n(source, length_, (*this)[row]); }
  void write(int64_t row, float* target) const { std::copy_n((*this)[row], length_, target); }

 private:
  int64_t length_, pitch_;
  float* floats_;
};

void multiply_into(const PackedMatrix& matrix, const RoundedRows& rows, int64_t count,
                   const Buffer& target) {
  matrix.multiply(rows, count, false, [&](int64_t panel, int64_t row, const Values& values) {
    std::memcpy(target[row] + panel * kPanel, values, sizeof values);
  });
}

// Runs sequences `first..first + count` through all time steps. `count` is at most
// `RoundedRows::kMost`.
void run_sequences(const qops_tensor& x, const Direction& direction, const Weights& weights,
                   bool backwards, int64_t first, int64_t count) {
  const int64_t length = x.sizes[0], cells = direction.c.sizes[1], outputs = direction.h.sizes[1];
  const ScratchScope scope;
  // The input's term of the gates does not depend on the state, so it is computed for `chunk` time
  // steps at once.
  const int64_t chunk = std::min(length, RoundedRows::kMost / count);
  RoundedRows inputs(chunk * count, x.sizes[2]), states(count, cells);
  Buffer gates(chunk * count, weights.input.panels() * kPanel);
  Buffer h(count, cells), c(count, cells), projected(count, outputs);
  Buffer& result = weights.projection ? projected : h;
  const auto time = [&](int64_t step) { return backwards ? length - 1 - step : step; };
  for (int64_t i = 0; i < count; ++i) {
    result.read(i, floats_at(direction.h, first + i));
    c.read(i, floats_at(direction.c, first + i));
  }

  for (int64_t step = 0; step < length; ++step) {
    const int64_t ahead = step % chunk * count;
    if (ahead == 0) {
      const int64_t rows = std::min(chunk, length - step) * count;
      for (int64_t i = 0; i < rows; ++i) {
        const float* row = floats_at(x, time(step + i / count), first + i % count);
        inputs.set(i, {row, x.sizes[2], x.strides[2]});
      }
      multiply_into(weights.input, inputs, rows, gates);
    }
    for (int64_t i = 0; i < count; ++i) states.set(i, result.row(i));
    weights.state.multiply(
        states, count, step % 2, [&](int64_t panel, int64_t i, const Values& values) {
          const float* from_input = gates[ahead + i] + panel * kPanel;
          // The gates are in PyTorch's order: input, forget, cell, output.
          const auto gate = [&](int v) {
            return values[v] + load<Floats>(from_input + v * kLanes);
          };
          float* const cell = c[i] + panel * kLanes;
          const Floats next =
              multiply_add(sigmoid(gate(1)), load<Floats>(cell), sigmoid(gate(0)) * tanh(gate(2)));
          store(cell, next);
          store(h[i] + panel * kLanes, sigmoid(gate(3)) * tanh(next));
        });
    if (weights.projection) {
      for (int64_t i = 0; i < count; ++i) states.set(i, h.row(i));
      multiply_into(*weights.projection, states, count, projected);
    }
    for (int64_t i = 0; i < count; ++i) {
      result.write(i, floats_at(direction.out, time(step), first + i));
    }
  }

  for (int64_t i = 0; i < count; ++i) {
    result.write(i, floats_at(direction.h, first + i));
    c.write(i, floats_at(direction.c, first + i));
  }
}

}  // namespace

void lstm_layer(const Context& context, const Args& args) {
  const int64_t directions = args.direction_count, batch = args.x.sizes[1];
  std::optional<Weights> weights[2];
  for (int i = 0; i < directions; ++i) weights[i].emplace(context, args.directions[i], batch);
  if (context.purpose != Purpose::kRun) return;

  // Each group of sequences reads all of the weights at every time step, so make as few groups as
  // will occupy the threads evenly.
  const int64_t shares = ceil_div(context.threads, directions);
  const int64_t groups = std::min(batch, round_up(ceil_div(batch, RoundedRows::kMost), shares));
  const int64_t cells = args.directions[0].c.sizes[1];
  const double work = 4.0 * cells * (cells + args.x.sizes[2]) * args.x.sizes[0] * (batch / groups);
  const int64_t grain = int64_t(std::ceil(kThreadWork / work));
  parallel_for(context, directions * groups, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t i = task / groups, group = task % groups, first = group * batch / groups;
      const int64_t count = (group + 1) * batch / groups - first;
      run_sequences(args.x, args.directions[i], *weights[i], i == 1, first, count);
    }
  });
}

}  // namespace qops::QOPS_ISA
