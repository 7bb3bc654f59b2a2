// Max and average pooling, in two separable passes. Each output row first reduces its source rows
// vertically ("down") to one row, and then reduces that row horizontally ("across").
#include <iterator>
#include <limits>

#include "block_copy.h"
#include "epilogue_writer.h"
#include "gather.h"
#include "image.h"
#include "parallel.h"

namespace qops::QOPS_ISA {
namespace {

// The `count` source indices `first`, `first + gap` and so on that one result reads along one axis.
// An average divides by `divisor`, which may also count padding.
struct Taps {
  int64_t first, count, gap, divisor;
};

// Gives the taps of each output index along one axis. `window` is null if the pool is adaptive.
struct Windows {
  Taps operator()(int64_t i) const {
    if (!window) {
      const int64_t first = i * size / results, count = ceil_div((i + 1) * size, results) - first;
      return {first, count, 1, count};
    }
    const int64_t padding = window->padding[axis], gap = window->dilation[axis];
    const int64_t start = i * window->stride[axis] - padding;
    const int64_t stop = start + (window->size[axis] - 1) * gap + 1;
    const int64_t first = start < 0 ? start + round_up(-start, gap) : start;
    const int64_t length = std::max<int64_t>(std::min(stop, size) - first, 0);
    const int64_t count = gap == 1 ? length : ceil_div(length, gap);
    return {first, count, gap, counts_padding ? std::min(stop, size + end_padding) - start : count};
  }

  const qops_window* window;
  int axis;
  int64_t size, results, end_padding;
  bool counts_padding;
};

// The geometry that all the threads share. A row has `length` elements in `x` and `out_length` in
// `out`, with `depth` channels to a pixel: all of them if `x` is channels-last, and otherwise one.
struct Pool {
  Pool(const Args& a, const qops_window* window)
      : x(a.x),
        out(a.out),
        rows{window, 0, x.sizes[2], out.sizes[2], a.bottom_padding, a.reduction == QOPS_AVG},
        columns{window, 1, x.sizes[3], out.sizes[3], a.window.padding[1], a.reduction == QOPS_AVG},
        depth(is_channels_last(x) ? x.sizes[1] : 1),
        length(x.sizes[3] * depth),
        out_length(out.sizes[3] * depth),
        is_dense((depth == 1 || x.strides[1] == 1) && (x.sizes[3] == 1 || x.strides[3] == depth)) {}

  const qops_tensor &x, &out;
  const Windows rows, columns;
  const int64_t depth, length, out_length;
  const bool is_dense;
};

// `count` dense rows, `pitch` bytes apart.
struct Rows {
  const uint8_t* first;
  int64_t count, pitch;
};

// Sets `target` to the elementwise unsigned maximum of `rows`, and of `target` itself if
// `accumulates`. The rows are XORed with `flip` and the result with `unflip`, which handles int8.
void take_largest(int64_t length, Rows rows, uint8_t flip, bool accumulates, uint8_t unflip,
                  uint8_t* target) {
  const auto reduce = [=](auto largest, int64_t i) {
    using Chunk = decltype(largest);
    if (accumulates) largest = load<Chunk>(target + i);
    for (int64_t row = 0; row < rows.count; ++row) {
      const Chunk next = load<Chunk>(rows.first + row * rows.pitch + i) ^ flip;
      largest = largest > next ? largest : next;
    }
    store<Chunk>(target + i, largest ^ unflip);
  };
  if (length >= kVectorBytes) return for_each_span(length, [=](int64_t i) { reduce(Bytes{}, i); });
  if (length >= kPartBytes) {
    return for_each_span<kPartBytes>(length, [=](int64_t i) { reduce(Part{}, i); });
  }
  for (int64_t i = 0; i < length; ++i) reduce(uint8_t{}, i);
}

// Max pooling of 8-bit codes with a fixed window. It takes the horizontal maximum at every column,
// by treating the window's taps as shifted rows, and then gathers the columns that the stride
// picks.
class Maximum {
 public:
  using Shared = Converter;

  void prepare(const Pool& p, const Converter&) {
    const qops_window& window = *p.columns.window;
    starts_ = ((p.out.sizes[3] - 1) * window.stride[1] + 1) * p.depth;
    const int64_t left = window.padding[1] * p.depth;
    const int64_t reach = (window.size[1] - 1) * window.dilation[1] * p.depth;
    const int64_t room = round_up(std::max(starts_ + reach, left + p.length), 64) + 128;
    uint8_t* bytes = scratch_.get<uint8_t>(3 * room);
    // Codes are made unsigned, so zero is neutral as padding. The image's columns start aligned.
    std::memset(bytes, 0, room);
    down_ = bytes + round_up(left, 64);
    shifted_ = {down_ - left, window.size[1], window.dilation[1] * p.depth};
    across_ = bytes + room;
    picked_ = bytes + 2 * room;
    gather_.plan(p.out.sizes[3], p.depth, [&](int64_t i) { return i * window.stride[1]; });
  }

  void add(const Pool& p, Rows rows, bool is_first) {
    take_largest(p.length, rows, sign_flip(p.x), !is_first, 0, down_);
  }

  void finish(const Pool& p, const Converter& convert, Taps taps, uint8_t* out) {
    take_largest(std::max<int64_t>(starts_, kVectorBytes), shifted_, 0, false, sign_flip(p.x),
                 across_);
    gather_(across_, picked_);
    if (convert.is_copy()) {
      std::memcpy(out, picked_, p.out_length);
    } else {
      convert(p.out_length, picked_, {out});
    }
    // A dilated window can miss the image entirely, which gives -infinity or the lowest code.
    if (taps.count && p.columns.window->dilation[1] == 1) return;
    for (int64_t i = 0; i < p.out.sizes[3]; ++i) {
      if (taps.count && p.columns(i).count) continue;
      if (is_float(p.out)) {
        std::fill_n(reinterpret_cast<float*>(out) + i * p.depth, p.depth, -INFINITY);
      } else if (is_wide(p.out)) {
        std::fill_n(reinterpret_cast<int16_t*>(out) + i * p.depth, p.depth, int16_t(p.out.qmin));
      } else {
        std::fill_n(out + i * p.depth, p.depth, uint8_t(p.out.qmin));
      }
    }
  }

 private:
  Gather gather_;
  Scratch scratch_;
  Rows shifted_;
  uint8_t *down_, *across_, *picked_;
  int64_t starts_;
};

// Average pooling of 8-bit codes. Columns are summed as integers, and the rest is done in floats.
class Average {
 public:
  using Shared = EpilogueWriter;

  void prepare(const Pool& p, const EpilogueWriter&) {
    const int64_t room = round_up(p.length, kVectorBytes) + kLanes;
    const int64_t width = strips(p).length;
    down_ = floats_.get<float>(room + width * p.depth + kVectorBytes);
    means_ = down_ + room;
    // What is read past a row's end must not be a denormal, which is slow.
    std::fill(down_ + p.length, means_, 0.0f);
    std::fill_n(means_ + width * p.depth, kVectorBytes, 0.0f);
    spans_ = span_scratch_.get<Span>(width);
    flip_ = sign_flip(p.x);
    zero_ = zero_point(p.x) + flip_;
  }

  void add(const Pool& p, Rows rows, bool is_first) {
    const int32_t flip = flip_, zeros = zero_ * int32_t(rows.count);
    const int64_t length = p.length;
    float* down = down_;
    int64_t i = 0;
    const auto add_vectors = [&](auto& sums) {
      const int64_t width = std::size(sums) * kLanes;
      for (; i + width <= length; i += width) {
        for (Ints& sum : sums) sum = splat(-zeros);
        for (int64_t row = 0; row < rows.count; ++row) {
          const uint8_t* bytes = rows.first + row * rows.pitch + i;
          for (size_t k = 0; k < std::size(sums); ++k)
            sums[k] += widen_bytes(bytes + k * kLanes) ^ flip;
        }
        for (size_t k = 0; k < std::size(sums); ++k) {
          float* total = down + i + k * kLanes;
          store(total, to_floats(sums[k]) + (is_first ? Floats{} : load<Floats>(total)));
        }
      }
    };
    Ints four[4], one[1];
    add_vectors(four);
    add_vectors(one);
    for (; i < length; ++i) {
      int32_t sum = -zeros;
      for (int64_t row = 0; row < rows.count; ++row) sum += rows.first[row * rows.pitch + i] ^ flip;
      down[i] = float(sum) + (is_first ? 0 : down[i]);
    }
  }

  void finish(const Pool& p, const EpilogueWriter& finish, Taps taps, uint8_t* out) {
    const Split split = strips(p);
    for (int64_t strip = 0; strip < split.count; ++strip) {
      const int64_t start = split.start(strip);
      for (int64_t i = 0; i < split.length && start != planned_; ++i) {
        const Taps across = p.columns(start + i);
        spans_[i] = {down_ + across.first * p.depth, across.count, 1.0f / float(across.divisor)};
      }
      planned_ = start;
      finish_strip(p.depth, split.length, finish, taps,
                   out + start * p.depth * element_size(p.out));
    }
  }

 private:
  // The column sums that one output pixel adds up, and the reciprocal of their divisor.
  struct Span {
    const float* first;
    int64_t count;
    float share;
  };

  // A very wide result is made in pieces, so that its spans take little memory.
  static Split strips(const Pool& p) { return {p.out.sizes[3], 1 << 14}; }

  void finish_strip(int64_t depth, int64_t width, const EpilogueWriter& finish, Taps taps,
                    uint8_t* out) const {
    float* means = means_;
    const Span* spans = spans_;
    for (int64_t i = 0; i < width; ++i) {
      const Span span = spans[i];
      for (int64_t c = 0; c < depth; c += kLanes) {
        store(means + i * depth + c, sum(span.first + c, span.count, depth) * span.share);
      }
    }
    const float share = 1.0f / float(taps.divisor);
    finish(width * depth, {out}, [=](int64_t i) {
      const Quad sums = Quad::at(means, i);
      return Quad::of([&](int k) { return sums[k] * share; });
    });
  }

  // Pairwise summation, which keeps the rounding error small for a very wide window.
  __attribute__((noinline)) static Floats sum_halves(const float* first, int64_t count,
                                                     int64_t pitch) {
    const int64_t half = count / 2;
    return sum(first, half, pitch) + sum(first + half * pitch, count - half, pitch);
  }

  static QOPS_INLINE Floats sum(const float* first, int64_t count, int64_t pitch) {
    if (count > 64) return sum_halves(first, count, pitch);
    Floats total = load<Floats>(first);
#pragma GCC unroll 1
    for (int64_t i = 1; i < count; ++i) total += load<Floats>(first + i * pitch);
    return total;
  }

  Scratch floats_, span_scratch_;
  float *down_, *means_;
  Span* spans_;
  int64_t planned_ = -1;  // The first column that `spans_` are for.
  int32_t flip_, zero_;
};

// The scalar fallback for what the two classes above do not handle: int16 codes and adaptive max.
template <typename Element, bool kIsMax>
class OfElements {
  using Total = std::conditional_t<kIsMax, Element, int64_t>;

 public:
  using Shared = EpilogueWriter;

  void prepare(const Pool& p, const EpilogueWriter&) {
    down_ = sums_.get<Total>(p.length + p.depth);
    steps_ = floats_.get<float>(p.out_length + kVectorBytes);
    std::fill_n(steps_ + p.out_length, kVectorBytes, 0.0f);
  }

  void add(const Pool& p, Rows rows, bool is_first) {
    if (is_first) std::fill_n(down_, p.length, kNeutral);
    for (int64_t row = 0; row < rows.count; ++row) {
      join(reinterpret_cast<const Element*>(rows.first + row * rows.pitch), p.length, down_);
    }
  }

  void finish(const Pool& p, const EpilogueWriter& finish, Taps taps, uint8_t* out) {
    Total* const pixel = down_ + p.length;
    for (int64_t i = 0; i < p.out.sizes[3]; ++i) {
      const Taps across = p.columns(i);
      const int64_t terms = taps.count * across.count;
      std::fill_n(pixel, p.depth, kNeutral);
      for (int64_t tap = 0; terms && tap < across.count; ++tap) {
        join(down_ + (across.first + tap * across.gap) * p.depth, p.depth, pixel);
      }
      const auto zeros = double(is_float(p.x) ? 0 : zero_point(p.x) * (kIsMax ? 1 : terms));
      const double share = kIsMax ? 1 : 1 / (double(taps.divisor) * double(across.divisor));
      for (int64_t c = 0; c < p.depth; ++c) {
        steps_[i * p.depth + c] = terms ? float((double(pixel[c]) - zeros) * share) : -INFINITY;
      }
    }
    finish(p.out_length, {out}, [steps = steps_](int64_t i) { return Quad::at(steps, i); });
  }

 private:
  using Limits = std::numeric_limits<Total>;
  static constexpr Total kNeutral = !kIsMax                ? 0
                                    : Limits::has_infinity ? -Limits::infinity()
                                                           : Limits::min();

  // Accumulates `terms` into `target`, elementwise. A maximum propagates NaN.
  template <typename Term>
  static void join(const Term* terms, int64_t count, Total* __restrict target) {
    for (int64_t i = 0; i < count; ++i) {
      const Total term = terms[i], old = target[i];
      target[i] = !kIsMax ? old + term : (term > old) | (term != term) ? term : old;
    }
  }

  Scratch sums_, floats_;
  Total* down_;
  float* steps_;
};

// Runs a pool. For each output row, `Reduction::add` takes the source rows a few at a time, and
// `Reduction::finish` reduces across and writes the row.
template <typename Reduction>
void reduce(const Context& context, const Pool& p, const typename Reduction::Shared& shared) {
  // More rows at once than this would defeat the processor's prefetcher.
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t planes = p.x.sizes[1] / p.depth, height = p.out.sizes[2];
  const int64_t grain = kGrainElements / (p.length * std::max<int64_t>(p.rows(0).count, 1));
  parallel_for(context, p.x.sizes[0] * planes * height, grain, [&](int64_t begin, int64_t end) {
    Reduction reduction;
    Stage source, out;
    reduction.prepare(p, shared);
    if (!p.is_dense)
      source.plan(Stage::kRead, row_axes(p.x, p.depth, p.x.sizes[3]), 2, element_size(p.x));
    out.plan(Stage::kWrite, row_axes(p.out, p.depth, p.out.sizes[3]), 2, element_size(p.out));
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i % height, plane = i / height % planes, image = i / height / planes;
      const Taps taps = p.rows(row);
      const int64_t at_once = p.is_dense ? kRowsAtOnce : 1;
      for (int64_t tap = 0; tap < taps.count; tap += at_once) {
        const uint8_t* first = address(p.x, image, plane, taps.first + tap * taps.gap);
        const Rows rows{p.is_dense ? first : source.read(first),
                        std::min(at_once, taps.count - tap),
                        taps.gap * p.x.strides[2] * element_size(p.x)};
        reduction.add(p, rows, tap == 0);
      }
      uint8_t* target = address(p.out, image, plane, row);
      reduction.finish(p, shared, taps, out.open(target));
      out.write(target);
    }
  });
}

void average(const Context& context, const Pool& p) {
  const Reader read(p.x);
  const EpilogueWriter finish(read.scale, read.bound, kNoEpilogue, p.out);
  (is_wide(p.x) ? reduce<OfElements<int16_t, false>> : reduce<Average>)(context, p, finish);
}

void maximum_of_elements(const Context& context, const Pool& p) {
  const EpilogueWriter finish(Reader(p.x).scale, INFINITY, kNoEpilogue, p.out);
  (is_float(p.x)            ? reduce<OfElements<float, true>>
   : is_wide(p.x)           ? reduce<OfElements<int16_t, true>>
   : p.x.dtype == QOPS_INT8 ? reduce<OfElements<int8_t, true>>
                            : reduce<OfElements<uint8_t, true>>)(context, p, finish);
}

}  // namespace

void pool2d(const Context& context, const Args& a) {
  const Pool p(a, &a.window);
  if (a.reduction != QOPS_MAX) return average(context, p);
  if (is_wide(a.x)) return maximum_of_elements(context, p);
  reduce<Maximum>(context, p, Converter(a.x, kNoEpilogue, a.out));
}

void adaptive_pool2d(const Context& context, const Args& a) {
  (a.reduction == QOPS_MAX ? maximum_of_elements : average)(context, Pool(a, nullptr));
}

}  // namespace qops::QOPS_ISA
