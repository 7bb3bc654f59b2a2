// Nearest, bilinear and bicubic resizing, on tiles of the result. Each source row of a tile is
// resized horizontally ("across") once, and then serves every result row that interpolates it
// vertically ("down").
#include "block_copy.h"
#include "elementwise.h"
#include "epilogue_writer.h"
#include "gather.h"
#include "image.h"
#include "parallel.h"

namespace qops::QOPS_ISA {
namespace {

// What one output index reads along one axis: the source indices `first` to `second`, inclusive.
// Its source position is `centre + weight`.
struct Tap {
  int64_t first, second;
  float weight;
  int64_t centre;

  // The source index and the coefficient of bicubic tap `i`, from 0 to 3. The coefficients follow
  // Keys's cubic kernel with a = -0.75.
  int64_t index(int i) const { return std::clamp(centre - 1 + i, first, second); }
  float share(int i) const {
    const float t = std::abs(weight - float(i - 1));
    return i % 3 ? (1.25f * t - 2.25f) * t * t + 1 : ((-0.75f * t + 3.75f) * t - 6) * t + 3;
  }
};

// The height or the width, cut into pieces that each read `span` source indices at most.
class Dimension {
 public:
  Dimension(const Args& a, int axis, double wanted)
      : split(a.out.sizes[2 + axis], int64_t(std::min(wanted, double(a.out.sizes[2 + axis])))),
        size_(a.x.sizes[2 + axis]),
        args_(a),
        axis_(axis),
        first_source_(axis ? 0 : a.first_x_row),
        first_result_(axis ? 0 : a.first_out_row),
        blends_(a.mode >= QOPS_BILINEAR) {
    for (int64_t piece = 0; piece < split.count; ++piece) {
      const int64_t start = split.start(piece);
      span = std::max(span, tap(start + split.length - 1).second - tap(start).first + 1);
    }
  }

  Tap tap(int64_t i) const {
    const float position = source_position(args_, axis_, first_result_ + i);
    if (args_.mode == QOPS_BICUBIC) {
      const int64_t centre = int64_t(std::floor(position)) - first_source_;
      const auto inside = [&](int64_t index) { return std::clamp<int64_t>(index, 0, size_ - 1); };
      return {inside(centre - 1), inside(centre + 2), position - std::floor(position), centre};
    }
    const int64_t first = std::min(int64_t(position) - first_source_, size_ - 1);
    const float weight = std::min(position - float(first_source_ + first), 1.0f);
    return {first, std::min(first + blends_, size_ - 1), weight, first};
  }

  // Whether this is nearest upsampling by a whole factor, which only repeats each source index.
  bool only_repeats() const {
    const int64_t factor = split.size / size_;
    if (blends_ || factor * size_ != split.size) return false;
    for (int64_t i = 0; i < size_; ++i) {
      if (tap(i * factor).first != i || tap((i + 1) * factor - 1).first != i) return false;
    }
    return true;
  }

  int64_t source_start(int64_t piece) const {
    return std::min(tap(split.start(piece)).first, size_ - span);
  }

  Split split;
  int64_t span = 1;

 private:
  int64_t size_;
  const Args& args_;
  int axis_;
  int64_t first_source_, first_result_;
  bool blends_;
};

// How the result is cut into tiles, which all the threads share. A tile is a strip of columns, a
// band of rows and a group of planes.
struct Tiling {
  explicit Tiling(const Args& a)
      : args(a),
        blends(a.mode >= QOPS_BILINEAR),
        is_cubic(a.mode == QOPS_BICUBIC),
        depth(is_channels_last(a.out) ? a.out.sizes[1] : 1),
        columns(a, 1, strip_width()),
        rows(a, 0, std::max<double>(blends ? 16 : 4, 8192 / (columns.span * depth)) / a.steps[0]),
        planes(a.out.sizes[1] / depth,
               is_channels_last(a.x) ? 32 : 4096 / (columns.span * rows.span)),
        row_length(columns.split.length * depth),
        read(a.x),
        convert(a.x, a.epilogue, a.out),
        finish(read.scale, read.bound * (is_cubic ? 2 : 1), a.epilogue, a.out) {}

  // The output columns in a tile. Rows should stay in cache, but a planar source needs at least 16
  // columns to transpose well.
  double strip_width() const {
    const double step = args.steps[1], elements = is_cubic ? 1024 : blends ? 4096 : 16384;
    const double width = elements / double(depth) / std::max(step, 1.0);
    return std::max(width, std::min((is_channels_last(args.x) ? 4 : 32) / step, 16384.0));
  }

  const Args& args;
  const bool blends, is_cubic;
  const int64_t depth;
  const Dimension columns, rows;
  const Split planes;
  const int64_t row_length;
  const Reader read;
  const Converter convert;
  const EpilogueWriter finish;
};

// One thread's buffers, and its work on a range of tiles.
class Resizer {
 public:
  void run(const Tiling& t, int64_t begin, int64_t end) {
    prepare(t);
    int64_t planned_strip = -1;
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t group = tile % t.planes.count, bands = tile / t.planes.count;
      const int64_t band = bands % t.rows.split.count, images = bands / t.rows.split.count;
      const int64_t image = images % t.args.out.sizes[0], strip = images / t.args.out.sizes[0];
      if (strip != planned_strip) plan_strip(t, planned_strip = strip);
      const int64_t channel = t.planes.start(group);
      const uint8_t* source = source_.read(address(
          t.args.x, image, channel, t.rows.source_start(band), t.columns.source_start(strip)));
      for (int64_t plane = 0; plane < t.planes.length; ++plane) {
        resize_plane(t, source + source_.row_offset(plane * t.rows.span), image, channel + plane,
                     band, t.columns.split.start(strip));
      }
    }
  }

 private:
  void prepare(const Tiling& t) {
    const qops_tensor &x = t.args.x, &out = t.args.out, &residual = t.args.epilogue.residual;
    Axes<1> tile = row_axes(x, t.depth, t.columns.span);
    tile.push_back({t.rows.span, {x.strides[2]}});
    tile.push_back({t.planes.length, {x.strides[1]}});
    source_.plan(Stage::kRead, tile, 2, element_size(x), true);

    // If nearest resizing only copies elements or maps them through a table, a finished row is kept
    // in the buffer and stored once for each output row that repeats it.
    repeats_ = !t.blends && (t.convert.is_table() || t.convert.is_copy());
    const int64_t width = t.columns.split.length;
    out_.plan(Stage::kWrite, row_axes(out, t.depth, width), 2, element_size(out), repeats_);
    if (residual.data) {
      residual_.plan(Stage::kRead, row_axes(residual, t.depth, width), 2, element_size(residual));
    }

    const int64_t room = round_up(std::max(t.row_length, t.columns.span * t.depth), 64) + 80;
    const int taps = t.is_cubic ? 4 : 2;
    float* floats = scratch_.get<float>((3 * taps + 1) * room);
    for (int i = 0; i < taps; ++i) {
      picked_[i] = reinterpret_cast<uint8_t*>(floats + i * room);
      blended_[i] = floats + (taps + i) * room, weights_[i] = floats + (2 * taps + i) * room;
    }
    slopes_ = t.args.epilogue.has_slope ? floats + 3 * taps * room : nullptr;
    slopes_channel_ = -1;
  }

  // Plans the horizontal gathers and weights for one strip of columns.
  void plan_strip(const Tiling& t, int64_t strip) {
    const int64_t width = t.columns.split.length, bytes = t.depth * element_size(t.args.x);
    const int64_t start = t.columns.split.start(strip), left = t.columns.source_start(strip);
    const auto tap = [&](int64_t i) { return t.columns.tap(start + i); };
    for (int k = 0; t.is_cubic && k < 4; ++k) {
      gathers_[k].plan(width, bytes, [&](int64_t i) { return tap(i).index(k) - left; });
      for (int64_t i = 0; i < width; ++i) {
        std::fill_n(weights_[k] + i * t.depth, t.depth, tap(i).share(k));
      }
    }
    if (t.is_cubic) return;
    gathers_[0].plan(width, bytes, [&](int64_t i) { return tap(i).first - left; });
    if (!t.blends) return;
    gathers_[1].plan(width, bytes, [&](int64_t i) { return tap(i).second - left; });
    for (int64_t i = 0; i < width; ++i)
      std::fill_n(weights_[0] + i * t.depth, t.depth, tap(i).weight);
  }

  void load_slopes(const Tiling& t, int64_t channel) {
    for (int64_t c = 0; c < t.depth; ++c) {
      const float slope = float(element(t.args.epilogue.slope, channel + c));
      for (int64_t i = c; i < t.row_length; i += t.depth) slopes_[i] = slope;
    }
    slopes_channel_ = channel;
  }

  void resize_plane(const Tiling& t, const uint8_t* source, int64_t image, int64_t channel,
                    int64_t band, int64_t column) {
    if (slopes_ && slopes_channel_ != channel) load_slopes(t, channel);
    const qops_tensor& residual = t.args.epilogue.residual;
    const int64_t start = t.rows.split.start(band), top = t.rows.source_start(band);
    int64_t held[4] = {-1, -1, -1, -1};  // The source row that each buffer holds, resized across.
    for (int64_t row = start; row < start + t.rows.split.length; ++row) {
      uint8_t* out = address(t.args.out, image, channel, row, column);
      Destination to{out_.open(out), nullptr, slopes_};
      if (residual.data)
        to.residual = residual_.read(address(residual, image, channel, row, column));
      const Tap tap = t.rows.tap(row);
      if (t.is_cubic) {
        for (int64_t y = tap.first; y <= tap.second; ++y) {
          if (held[y & 3] == y) continue;
          cubic_across(t, source + source_.row_offset(y - top), blended_[y & 3]);
          held[y & 3] = y;
        }
        cubic_down(t, tap, to);
      } else if (t.blends) {
        // Neighbouring rows differ in parity, so each has a buffer of its own.
        for (const int64_t y : {tap.first, tap.second}) {
          if (held[y & 1] == y) continue;
          blend_across(t, source + source_.row_offset(y - top), blended_[y & 1]);
          held[y & 1] = y;
        }
        blend_down(t, blended_[tap.first & 1], blended_[tap.second & 1], tap.weight, to);
      } else {
        if (held[0] != tap.first) pick_across(t, source + source_.row_offset(tap.first - top), to);
        held[0] = tap.first;
        if (!repeats_) t.convert(t.row_length, picked_[0], to);
      }
      out_.write(out);
    }
  }

  void pick_across(const Tiling& t, const uint8_t* source, Destination to) const {
    if (repeats_ && !t.convert.is_copy()) {
      t.convert(t.columns.span * t.depth, source, {picked_[1]});
      source = picked_[1];
    }
    gathers_[0](source, repeats_ ? to.out : picked_[0]);
  }

  void blend_across(const Tiling& t, const uint8_t* source, float* target) const {
    for (int i = 0; i < 2; ++i) gathers_[i](source, picked_[i]);
    const uint8_t *left = picked_[0], *right = picked_[1];
    const float* weights = weights_[0];
    const Reader read = t.read;
    for (int64_t i = 0, count = t.row_length; i < count; i += kVectorBytes) {
      const Quad a = read(left, i), b = read(right, i), w = Quad::at(weights, i);
      Quad::of([&](int k) { return blend(a[k], b[k], w[k]); }).store_at(target, i);
    }
  }

  static void blend_down(const Tiling& t, const float* upper, const float* lower, float weight,
                         Destination to) {
    t.finish(t.row_length, to, [=](int64_t i) {
      const Quad a = Quad::at(upper, i), b = Quad::at(lower, i);
      return Quad::of([&](int k) { return blend(a[k], b[k], splat(weight)); });
    });
  }

  void cubic_across(const Tiling& t, const uint8_t* source, float* target) const {
    for (int j = 0; j < 4; ++j) gathers_[j](source, picked_[j]);
    const Reader read = t.read;
    for (int64_t i = 0, count = t.row_length; i < count; i += kVectorBytes) {
      Quad sum{};
      for (int j = 0; j < 4; ++j) {
        const Quad v = read(picked_[j], i), w = Quad::at(weights_[j], i);
        sum = Quad::of([&](int k) { return multiply_add(v[k], w[k], sum[k]); });
      }
      sum.store_at(target, i);
    }
  }

  void cubic_down(const Tiling& t, const Tap& tap, Destination to) const {
    const float* rows[4];
    float shares[4];
    for (int j = 0; j < 4; ++j) rows[j] = blended_[tap.index(j) & 3], shares[j] = tap.share(j);
    t.finish(t.row_length, to, [=](int64_t i) {
      Quad sum{};
      for (int j = 0; j < 4; ++j) {
        const Quad v = Quad::at(rows[j], i);
        sum = Quad::of([&](int k) { return multiply_add(v[k], splat(shares[j]), sum[k]); });
      }
      return sum;
    });
  }

  // Linear interpolation. The form `a + weight * (b - a)` would turn an infinity into NaN.
  static QOPS_INLINE Floats blend(Floats a, Floats b, Floats weight) {
    return multiply_add(b, weight, a * (1.0f - weight));
  }

  Stage source_, residual_, out_;
  Gather gathers_[4];
  Scratch scratch_;
  uint8_t* picked_[4];
  float *blended_[4], *weights_[4], *slopes_;
  int64_t slopes_channel_;
  bool repeats_;
};

// Nearest upsampling by whole factors, as an elementwise op on a view of `x` that is broadcast
// along two extra axes.
static void repeat(const Context& context, const Args& a) {
  const int64_t *sizes = a.x.sizes, *from = a.x.strides, *to = a.out.strides;
  const int64_t* added = a.epilogue.residual.strides;
  Axes<kOperands> axes;
  for (int i = 0; i < 4; ++i) {
    const int64_t factor = a.out.sizes[i] / sizes[i];
    axes.push_back({sizes[i], {from[i], to[i] * factor, 0, added[i] * factor}});
    if (i >= 2) axes.push_back({factor, {0, to[i], 0, added[i]}});
  }
  elementwise(context, a, axes);
}

}  // namespace

void upsample(const Context& context, const Args& args) {
  const Tiling t(args);
  const bool is_elementwise = !is_float(args.x) && !args.epilogue.has_slope;
  if (is_elementwise && t.rows.only_repeats() && t.columns.only_repeats()) {
    return repeat(context, args);
  }
  const int64_t tiles =
      t.columns.split.count * args.out.sizes[0] * t.rows.split.count * t.planes.count;
  const int64_t grain = kGrainElements / (t.row_length * t.rows.split.length * t.planes.length);
  parallel_for(context, tiles, grain,
               [&](int64_t begin, int64_t end) { Resizer().run(t, begin, end); });
}

}  // namespace qops::QOPS_ISA
