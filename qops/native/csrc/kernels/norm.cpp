// Layer norm, which finishes a row at a time, and group norm, which reads its images twice.
#include "block_copy.h"
#include "epilogue_writer.h"
#include "parallel.h"
#include "row_buffer.h"
#include "row_windows.h"

namespace qops::QOPS_ISA {
namespace {

// Sums the lanes as a tree, because adding them one by one would take much of a short row's time.
QOPS_INLINE float sum_of(Floats v) {
  using Four = float __attribute__((vector_size(16)));
  const auto part = [&](int i) { return load<Four>(reinterpret_cast<const float*>(&v) + i); };
  Four sums = part(0);
  for (int i = 4; i < kLanes; i += 4) sums += part(i);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// Returns `count` zeroed floats of scratch memory, padded to whole Quads.
float* zeros(int64_t count) {
  const int64_t room = round_up(count, kVectorBytes);
  return static_cast<float*>(std::memset(scratch<float>(room), 0, room * sizeof(float)));
}

// The per-channel parameters, readers and writers that layer norm and group norm share.
struct Norm {
  // Each mean and variance is taken over `count` values, so no value lies more than sqrt(count)
  // standard deviations from the mean.
  Norm(const Args& a, int64_t channels, int64_t count)
      : read_x(a.x),
        read_addend(a.factor),
        x_scale(zeros(channels)),
        weight(zeros(channels)),
        bias(zeros(channels)),
        slope(a.epilogue.has_slope ? zeros(channels) : nullptr),
        general(1, INFINITY, a.epilogue, a.out),
        finite(1, fill(a, channels, std::sqrt(float(count))), a.epilogue, a.out) {}

  // Fills the per-channel arrays. Returns a bound on the magnitude of the results, or NaN.
  float fill(const Args& a, int64_t channels, float most_deviations) const {
    const double shared = a.x.scale.data ? a.x.scale.value : 1;
    float bound = 0;
    for (int64_t c = 0; c < channels; ++c) {
      x_scale[c] = float(element(a.x.scale, c) * shared);
      weight[c] = float(element(a.norm_weight, c) * element(a.gains, c));
      bias[c] = float(element(a.bias, c) * element(a.gains, c));
      if (slope) slope[c] = float(element(a.epilogue.slope, c));
      const float reach = std::abs(weight[c]) * most_deviations + std::abs(bias[c]);
      if (reach > bound || std::isnan(reach)) bound = reach;
    }
    return bound;
  }

  // Returns the dequantized `x + addend` from element `i` on. `addend` may be null.
  QOPS_INLINE Quad values(const uint8_t* x, const uint8_t* addend, const float* scales,
                          int64_t i) const {
    const Quad steps = read_x(x, i), scale = Quad::at(scales, i);
    const Quad own = Quad::of([&](int k) { return steps[k] * scale[k]; });
    if (!addend) return own;
    const Quad more = read_addend(addend, i);
    return Quad::of([&](int k) { return multiply_add(more[k], splat(read_addend.scale), own[k]); });
  }

  Reader read_x, read_addend;
  float *x_scale, *weight, *bias, *slope;
  // `finite` relies on the bound from `fill` to be faster. `general` also handles NaN and infinity.
  EpilogueWriter general, finite;
};

// Sums `term(vector, its index)` over a row, including its padding to whole Quads.
template <typename Term>
QOPS_INLINE float sum_over(const float* row, int64_t count, const Term& term) {
  Quad sums{};
  for (int64_t i = 0; i < count; i += kVectorBytes) {
    const Quad v = Quad::at(row, i);
    sums = Quad::of([&](int k) { return sums[k] + term(v[k], i + k * kLanes); });
  }
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// How group norm cuts [N, C, S] into rows. A row is one piece of the S pixels, with `depth`
// channels each: all C if the layout is channels-last, and otherwise one. The pieces of a plane are
// shared out among `parts` tasks.
struct Tiling {
  explicit Tiling(const qops_tensor& x)
      : depth(x.strides[1] < x.strides[2] || x.sizes[2] == 1 ? x.sizes[1] : 1),
        planes(x.sizes[1] / depth),
        pixels(x.sizes[2], 512 / depth),
        length(depth * pixels.length),
        parts(std::clamp<int64_t>(pixels.count * length / kGrainElements, 1,
                                  std::min<int64_t>(pixels.count, 16))) {}

  struct Task {
    int64_t image, channel, part, begin, end;  // `begin..end` are pieces of `pixels`.
  };
  Task task(int64_t i) const {
    const int64_t part = i % parts, plane = i / parts;
    return {plane / planes, plane % planes, part, pixels.count * part / parts,
            pixels.count * (part + 1) / parts};
  }

  // Sets each element of `row` to `of(c)`, where `c` is that element's channel.
  template <typename Of>
  void spread(float* row, const Task& task, const Of& of) const {
    for (int64_t c = 0; c < depth; ++c) row[c] = of(task.channel + c);
    for (int64_t done = depth; done < length; done *= 2) {
      std::memcpy(row + done, row, std::min(done, length - done) * sizeof(float));
    }
  }

  int64_t depth, planes;
  Split pixels;
  int64_t length, parts;
};

// Presents the rows that a `Tiling` cuts from one tensor as dense memory.
class Staged {
 public:
  Staged(const Tiling& tiling, const qops_tensor& t, Stage::Use use) : tiling_(tiling), t_(t) {
    const Axes<1> row{{tiling.depth, {t.strides[1]}}, {tiling.pixels.length, {t.strides[2]}}};
    if (t.data) stage.plan(use, row, 2, element_size(t));
  }

  uint8_t* place(const Tiling::Task& task, int64_t piece) const {
    return address(t_, task.image, task.channel, tiling_.pixels.start(piece));
  }
  const uint8_t* read(const Tiling::Task& task, int64_t piece) {
    return t_.data ? stage.read(place(task, piece)) : nullptr;
  }

  Stage stage;

 private:
  const Tiling& tiling_;
  const qops_tensor& t_;
};

// The sum and the sum of squares of one task's share of a channel. They are taken relative to its
// first value, `pivot`, to avoid cancellation in the variance.
struct Moments {
  double pivot, sum, squares;
};

// The first pass of group norm. It sums in float, and regularly flushes the sums to double.
class MomentAccumulator {
 public:
  MomentAccumulator(const Args& a, const Norm& norm, const Tiling& t)
      : norm_(norm), t_(t), x_(t, a.x, Stage::kRead), addend_(t, a.factor, Stage::kRead) {
    for (float** row : {&scales_, &pivots_, &sums_, &squares_}) *row = zeros(t.length);
  }

  // Writes the moments of the row's channel `c` to `moments[c * parts]`.
  void run(const Tiling::Task& task, Moments* moments) {
    t_.spread(scales_, task, [&](int64_t c) { return norm_.x_scale[c]; });
    const uint8_t *x = x_.read(task, task.begin), *addend = addend_.read(task, task.begin);
    for_each_span(t_.length,
                  [&](int64_t i) { norm_.values(x, addend, scales_, i).store_at(pivots_, i); });
    t_.spread(pivots_, task, [&](int64_t c) { return pivots_[c - task.channel]; });
    for (int64_t c = 0; c < t_.depth; ++c) moments[c * t_.parts] = {pivots_[c], 0, 0};
    for (int64_t piece = task.begin; piece < task.end; ++piece) {
      const int64_t overlap = piece * t_.pixels.length - t_.pixels.start(piece);
      add(x_.read(task, piece), addend_.read(task, piece), overlap * t_.depth);
      if (piece % 256 == 255 || piece + 1 == task.end) flush(moments);
    }
  }

 private:
  // Adds a row to the sums, except its first `counted` elements, which overlap the row before.
  void add(const uint8_t* x, const uint8_t* addend, int64_t counted) const {
    const Norm norm = norm_;
    const float *scales = scales_, *pivots = pivots_;
    float *sums = sums_, *squares = squares_;
    for_each_span(t_.length, [&](int64_t i) {
      const Quad v = norm.values(x, addend, scales, i), pivot = Quad::at(pivots, i);
      Quad d = Quad::of([&](int k) { return v[k] - pivot[k]; });
      if (i < counted) {
        float spilled[kVectorBytes];
        d.store_at(spilled, 0);
        std::fill_n(spilled, std::min<int64_t>(counted - i, kVectorBytes), 0);
        d = Quad::at(spilled, 0);
      }
      counted = std::max(counted, i + kVectorBytes);
      const Quad sum = Quad::at(sums, i), square = Quad::at(squares, i);
      Quad::of([&](int k) { return sum[k] + d[k]; }).store_at(sums, i);
      Quad::of([&](int k) { return multiply_add(d[k], d[k], square[k]); }).store_at(squares, i);
    });
  }

  void flush(Moments* moments) const {
    for (int64_t c = 0; c < t_.depth; ++c) {
      double sum = 0, squares = 0;
      for (int64_t i = c; i < t_.length; i += t_.depth) sum += sums_[i], squares += squares_[i];
      moments[c * t_.parts].sum += sum, moments[c * t_.parts].squares += squares;
    }
    for (float* row : {sums_, squares_}) std::fill_n(row, t_.length, 0);
  }

  const Norm& norm_;
  const Tiling& t_;
  Staged x_, addend_;
  float *scales_, *pivots_, *sums_, *squares_;
};

struct Statistics {
  float mean, inverse_deviation;
};

// Combines the moments of one group, which has `t.parts` entries for each of its `width` channels.
Statistics join(const Tiling& t, const Moments* moments, int64_t width, float eps) {
  const auto count = [&](int64_t i) {
    const Tiling::Task task = t.task(i % t.parts);
    return double(std::min(task.end * t.pixels.length, t.pixels.size) -
                  task.begin * t.pixels.length);
  };
  const double all = double(width * t.pixels.size);
  double mean = 0, variance = 0;
  for (int64_t i = 0; i < width * t.parts; ++i) {
    mean += (moments[i].pivot * count(i) + moments[i].sum) / all;
  }
  for (int64_t i = 0; i < width * t.parts; ++i) {
    const double offset = moments[i].pivot - mean;
    variance += (moments[i].squares + offset * (2 * moments[i].sum + offset * count(i))) / all;
  }
  return {float(mean), float(1 / std::sqrt(std::max(variance, 0.0) + eps))};
}

}  // namespace

void layer_norm(const Context& context, const Args& a) {
  const int64_t m = a.out.sizes[1], n = a.out.sizes[2], room = round_up(n, kVectorBytes);
  const Norm shared(a, n, n);
  const int64_t grain = ceil_div(kGrainElements / 8, n);
  parallel_for(context, a.out.sizes[0] * m, grain, [&](int64_t begin, int64_t end) {
    const Norm norm = shared;
    RowBuffer x(a.x), addend(a.factor), residual(a.epilogue.residual), out(a.out);
    // Short rows go through each pass several at a time, which hides the latency of their sums.
    constexpr int kMostRows = 8;
    const int64_t most = std::clamp<int64_t>(1024 / room, 1, kMostRows);
    float* const all = zeros(most * room);
    float* const inside = zeros(room);  // A mask: 1 within the row, and 0 in its padding.
    std::fill_n(inside, n, 1);
    Destinations destinations(a, begin);
    for (int64_t rows; begin < end; begin += rows) {
      const int64_t batch = begin / m, first = begin % m;
      rows = std::min({most, end - begin, m - first});
      for (int64_t r = 0; r < rows; ++r) {
        const uint8_t *own = x.read(batch, first + r), *added = addend.read(batch, first + r);
        float* const values = all + r * room;
        // Subtract the row's first value, so that a constant row becomes exactly zero, whatever
        // rounding error its mean would have had.
        const float pivot = a.rms ? 0 : norm.values(own, added, norm.x_scale, 0)[0][0];
        for_each_span(n, [&](int64_t i) {
          const Quad v = norm.values(own, added, norm.x_scale, i);
          Quad::of([&](int k) { return v[k] - pivot; }).store_at(values, i);
        });
        if (n < kVectorBytes) std::fill(values + n, values + room, 0);
      }
      float means[kMostRows] = {}, inverses[kMostRows] = {};
      for (int64_t r = 0; r < rows && !a.rms; ++r) {
        means[r] = sum_over(all + r * room, n, [](Floats v, int64_t) { return v; });
      }
      for (float& mean : means) mean /= float(n);
      for (int64_t r = 0; r < rows; ++r) {
        inverses[r] = sum_over(all + r * room, n, [=, mean = means[r]](Floats v, int64_t i) {
          const Floats deviation = (v - mean) * load<Floats>(inside + i);
          return deviation * deviation;
        });
      }
      for (float& squares : inverses) squares = 1 / std::sqrt(squares / float(n) + a.eps);
      for (int64_t r = 0; r < rows; ++r) {
        const float *values = all + r * room, mean = means[r], inverse = inverses[r];
        const int64_t place = destinations.next();  // The result is dense.
        const Destination to{out.place(0, place), residual.read(batch, first + r), norm.slope};
        (std::isnormal(inverse) ? norm.finite : norm.general)(n, to, [&](int64_t i) {
          const Quad v = Quad::at(values, i), w = Quad::at(norm.weight, i),
                     b = Quad::at(norm.bias, i);
          return Quad::of([&](int k) { return multiply_add((v[k] - mean) * inverse, w[k], b[k]); });
        });
        out.write(0, place);
      }
    }
  });
}

void group_norm(const Context& context, const Args& a) {
  const int64_t images = a.x.sizes[0], channels = a.x.sizes[1], width = channels / a.groups;
  const Norm shared(a, channels, width * a.x.sizes[2]);
  const Tiling t(a.x);
  const int64_t tasks = images * t.planes * t.parts;
  const int64_t grain = kGrainElements / 2 * t.parts / (t.depth * t.pixels.size);

  Moments* moments = scratch<Moments>(images * channels * t.parts);
  parallel_for(context, tasks, grain, [&](int64_t begin, int64_t end) {
    for (MomentAccumulator accumulator(a, shared, t); begin < end; ++begin) {
      const Tiling::Task task = t.task(begin);
      accumulator.run(task, moments + (task.image * channels + task.channel) * t.parts + task.part);
    }
  });
  Statistics* statistics = scratch<Statistics>(images * a.groups);
  bool is_finite = true;
  for (int64_t i = 0; i < images * a.groups; ++i) {
    statistics[i] = join(t, moments + i * width * t.parts, width, a.eps);
    is_finite &= std::isfinite(statistics[i].mean + statistics[i].inverse_deviation);
  }

  parallel_for(context, tasks, grain, [&](int64_t begin, int64_t end) {
    const Norm norm = shared;
    Staged x(t, a.x, Stage::kRead), addend(t, a.factor, Stage::kRead);
    Staged residual(t, a.epilogue.residual, Stage::kRead), out(t, a.out, Stage::kWrite);
    float *scales = zeros(t.length), *means = zeros(t.length), *factors = zeros(t.length);
    float *biases = zeros(t.length), *slopes = norm.slope ? zeros(t.length) : nullptr;
    for (; begin < end; ++begin) {
      const Tiling::Task task = t.task(begin);
      const auto of = [&](int64_t c) { return statistics[task.image * a.groups + c / width]; };
      t.spread(scales, task, [&](int64_t c) { return norm.x_scale[c]; });
      t.spread(means, task, [&](int64_t c) { return of(c).mean; });
      t.spread(factors, task, [&](int64_t c) { return of(c).inverse_deviation * norm.weight[c]; });
      t.spread(biases, task, [&](int64_t c) { return norm.bias[c]; });
      if (slopes) t.spread(slopes, task, [&](int64_t c) { return norm.slope[c]; });
      for (int64_t piece = task.begin; piece < task.end; ++piece) {
        const uint8_t *own = x.read(task, piece), *added = addend.read(task, piece);
        uint8_t* place = out.place(task, piece);
        const Destination to{out.stage.open(place), residual.read(task, piece), slopes};
        (is_finite ? norm.finite : norm.general)(t.length, to, [&](int64_t i) {
          const Quad v = norm.values(own, added, scales, i), mean = Quad::at(means, i);
          const Quad w = Quad::at(factors, i), b = Quad::at(biases, i);
          return Quad::of([&](int k) { return multiply_add(v[k] - mean[k], w[k], b[k]); });
        });
        out.stage.write(place);
      }
    }
  });
}

}  // namespace qops::QOPS_ISA
