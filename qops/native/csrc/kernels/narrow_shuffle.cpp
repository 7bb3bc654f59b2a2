// Each step of the loop moves a few pixels. It loads up to six runs of 16 bytes (windows) from the
// source's rows, and builds four runs of 16 bytes of the result's rows from them with `pshufb`. The
// last run in a row may spill into the next step's pixels, so the end of a row is moved byte by
// byte.
#include "narrow_shuffle.h"

#include <array>
#include <optional>
#include <utility>

#include "parallel.h"
#include "scratch.h"

namespace qops::QOPS_ISA {

#ifdef __AVX2__

namespace {

constexpr int kMostWindows = 6, kStepParts = 4, kStepBytes = kStepParts * kPartBytes;
constexpr int64_t kChunkBytes = 8192;
constexpr int64_t kLeastBytes = 1 << 14;  // Smaller tensors do not repay the planning.

// The layout of the source or of the result. A pixel has `pitch` contiguous bytes in each of a few
// rows, and `rows` loops over those.
struct Side {
  int64_t pitch;
  Axes<1> rows;

  int64_t runs_in_row(int64_t pixels) const { return ceil_div(pixels * pitch, kPartBytes); }
  int64_t runs(int64_t pixels) const { return runs_in_row(pixels) * rows.count(); }

  // How many pixels past the end of a step of `pixels` its last run reaches into.
  int64_t spare(int64_t pixels) const {
    return ceil_div(runs_in_row(pixels) * kPartBytes, pitch) - pixels;
  }

  // The offsets of the 16-byte runs that cover a step. The last offset repeats to fill the list.
  std::array<int64_t, kMostWindows> list_runs(int64_t pixels) const {
    std::array<int64_t, kMostWindows> starts, offsets;
    rows.list_offsets(0, starts.data());
    for (int i = 0, per_row = int(runs_in_row(pixels)); i < kMostWindows; ++i) {
      const int run = std::min(i, int(runs(pixels)) - 1);
      offsets[i] = starts[run / per_row] + run % per_row * kPartBytes;
    }
    return offsets;
  }
};

// The op's loops, split into one long loop over pixels, the loops within a pixel, and the rest.
struct Pattern {
  Side sides[2];
  int64_t pixels;  // The number of pixels in a row.
  // The loops over the bytes of one pixel, with strides as if a side's rows were `pitch` apart.
  Axes<2> bytes;
  Axes<kOperands> outer;

  // Returns nothing if no axis is long enough, or if the pixels of either side have gaps.
  static std::optional<Pattern> of(Axes<kOperands> axes) {
    auto* along = std::find_if(axes.begin(), axes.end(), [](auto& a) { return a.size >= 64; });
    if (along == axes.end()) return {};
    Pattern p{{{along->strides[kX], {}}, {along->strides[kOut], {}}}, along->size, {}, {}};
    axes.remove(int(along - axes.begin()));
    for (const auto& axis : axes) {
      const auto is_inner = [&](int side) { return axis.strides[side] < p.sides[side].pitch; };
      if (!is_inner(kX) && !is_inner(kOut)) {
        p.outer.push_back(axis);
        continue;
      }
      Axis<2> byte{axis.size, {axis.strides[kX], axis.strides[kOut]}};
      for (const int side : {kX, kOut}) {
        if (is_inner(side)) continue;
        byte.strides[side] = p.sides[side].pitch * p.sides[side].rows.count();
        p.sides[side].rows.push_back({axis.size, {axis.strides[side]}});
      }
      p.bytes.push_back(byte);
    }
    if (!p.is_dense(kX) || !p.is_dense(kOut)) return {};
    return p;
  }

  bool is_dense(int side) const {
    int64_t filled = 1;
    for (const auto& axis : bytes.simplified(side)) {
      if (axis.strides[side] != filled) return false;
      filled *= axis.size;
    }
    return filled == sides[side].pitch * sides[side].rows.count();
  }

  // The most pixels that one step can move, which may be 0.
  int64_t step() const {
    int64_t n = 0;
    while (sides[kX].runs(n + 1) <= kMostWindows && sides[kOut].runs(n + 1) <= kStepParts) ++n;
    return n;
  }
};

// The shuffle masks and the loop for one `Pattern`.
class NarrowShuffle {
 public:
  // `original` is the layout of the source tensor, for prefetching. The source of `p` differs from
  // it when the rows are first converted into a buffer.
  NarrowShuffle(const Pattern& p, const Side& original)
      : step_(p.step()),
        count_(p.bytes.count()),
        spare_(std::max(p.sides[kX].spare(step_), p.sides[kOut].spare(step_))),
        ahead_(original.list_runs(step_)),
        loop_(loops(std::make_integer_sequence<int, kMostWindows>{})[p.sides[kX].runs(step_) - 1]) {
    int64_t places[2][kStepBytes];  // Each byte's position, with a side's runs laid end to end.
    for (const int i : {kX, kOut}) {
      const Side& side = p.sides[i];
      const int64_t pitch = pitches_[i] = side.pitch, per_row = side.runs_in_row(step_);
      runs_[i] = side.list_runs(step_);
      p.bytes.list_offsets(i, places[i]);
      for (int64_t j = 0; j < count_; ++j) {
        const int row = int(places[i][j]) / int(pitch), byte = int(places[i][j] - row * pitch);
        bytes_[i][j] = runs_[i][row * per_row] + byte;
        places[i][j] = row * per_row * kPartBytes + byte;
      }
    }
    std::memset(picks_, 0x80, sizeof picks_);
    for (int64_t pixel = 0; pixel < step_; ++pixel) {
      for (int64_t j = 0; j < count_; ++j) {
        const int64_t from = places[kX][j] + pixel * pitches_[kX];
        picks_[from / kPartBytes][places[kOut][j] + pixel * pitches_[kOut]] = from % kPartBytes;
      }
    }
    // A step always stores four runs. The unused ones repeat the last, at the same address.
    for (auto& picks : picks_) {
      for (int64_t i = p.sides[kOut].runs(step_) * kPartBytes; i < kStepBytes; ++i) {
        picks[i] = picks[i - kPartBytes];
      }
    }
  }

  // Moves `count` pixels, and prefetches as many from `coming`.
  void operator()(const uint8_t* source, uint8_t* target, int64_t count,
                  const uint8_t* coming) const {
    const auto at = [&](auto* first, int side, int64_t i) { return first + i * pitches_[side]; };
    const int64_t last = count - spare_ - step_;
    (this->*loop_)(source, target, ceil_div(last, step_), coming);
    (this->*loop_)(at(source, kX, last), at(target, kOut, last), 1, at(coming, kX, last));
    for (int64_t pixel = count - spare_; pixel < count; ++pixel) {
      const uint8_t* from = at(source, kX, pixel);
      uint8_t* to = at(target, kOut, pixel);
      for (int64_t j = 0, n = count_; j < n; ++j) to[bytes_[kOut][j]] = from[bytes_[kX][j]];
    }
  }

 private:
  using Loop = void (NarrowShuffle::*)(const uint8_t*, uint8_t*, int64_t, const uint8_t*) const;

  template <int... i>
  static std::array<Loop, kMostWindows> loops(std::integer_sequence<int, i...>) {
    return {&NarrowShuffle::loop<i + 1>...};
  }

  template <int kWindows>
  void loop(const uint8_t* __restrict source, uint8_t* __restrict target, int64_t steps,
            const uint8_t* coming) const {
    const int64_t read = step_ * pitches_[kX], written = step_ * pitches_[kOut];
    for (; steps--; source += read, coming += read, target += written) {
      Bytes windows[kWindows];
#pragma GCC unroll 8
      for (int w = 0; w < kWindows; ++w) {
        windows[w] = in_every_part(source + runs_[kX][w]);
        __builtin_prefetch(coming + ahead_[w]);
      }
#pragma GCC unroll 4
      for (int first = 0; first < kStepParts; first += kParts) {
        Bytes parts{};
#pragma GCC unroll 8
        for (int w = 0; w < kWindows; ++w) {
          parts |= pick(windows[w], load<Bytes>(picks_[w] + first * kPartBytes));
        }
        store_parts(target, &runs_[kOut][first], parts);
      }
      // Prefetch the output too, since a store that misses the cache delays those to other rows.
      for (int i = 0; i < kStepParts; ++i) __builtin_prefetch(target + runs_[kOut][i] + 512);
    }
  }

  alignas(64) uint8_t picks_[kMostWindows][kStepBytes];
  int64_t step_, count_, spare_, pitches_[2], bytes_[2][kStepBytes];
  std::array<int64_t, kMostWindows> runs_[2], ahead_;
  Loop loop_;
};

}  // namespace

bool shuffle_narrow_pixels(const Context& context, const Args& a, const Axes<kOperands>& axes,
                           const Converter& convert) {
  if (!convert.is_table() || a.factor.data || axes.count() < kLeastBytes) return false;
  std::optional<Pattern> found = Pattern::of(axes.simplified(kOut));
  if (!found) return false;
  Pattern& p = *found;
  const Side original = p.sides[kX];
  const int64_t pitch = original.pitch, out_pitch = p.sides[kOut].pitch;
  // With a planar side or wide pixels, `BlockCopy` needs only one transpose, and is faster.
  const int64_t narrower = std::min(pitch, out_pitch);
  if (narrower <= 1 || narrower > kPartBytes || !p.step()) return false;

  // Unlike the pieces of a `Split`, chunks must not overlap: a step stores junk past its own
  // pixels, which could overwrite another thread's results. The last chunk takes the remainder.
  const int64_t length = std::min(p.pixels, kChunkBytes / p.bytes.count());
  const int64_t chunks = p.pixels / length, room = round_up(2 * length * pitch, kVectorBytes);
  const int64_t row_count = convert.is_copy() ? 0 : original.rows.count();
  int64_t rows[kMostWindows];
  original.rows.list_offsets(0, rows);
  // Unless the op is a plain copy, the codes first go through the table into a buffer of rows.
  if (row_count) p.sides[kX].rows = {{row_count, {room}}};
  const NarrowShuffle shuffle(p, original);

  struct Chunk {
    uint8_t *source, *target;
    int64_t count;
  };
  const auto locate = [&](int64_t task) {
    const int64_t first = task % chunks * length;
    Chunk chunk{static_cast<uint8_t*>(a.x.data) + first * pitch,
                static_cast<uint8_t*>(a.out.data) + first * out_pitch,
                task % chunks + 1 < chunks ? length : p.pixels - first};
    for (int64_t i = 0, rest = task / chunks; i < p.outer.rank(); rest /= p.outer[i++].size) {
      chunk.source += rest % p.outer[i].size * p.outer[i].strides[kX];
      chunk.target += rest % p.outer[i].size * p.outer[i].strides[kOut];
    }
    return chunk;
  };
  const int64_t tasks = p.outer.count() * chunks;
  const int64_t grain = kGrainElements / (axes.count() / tasks);
  parallel_for(context, tasks, grain, [&](int64_t begin, int64_t end) {
    uint8_t* converted = scratch<uint8_t>(row_count * room);
    for (Chunk next = locate(begin); begin < end;) {
      const auto [source, target, count] = std::exchange(next, locate(++begin));
      for (int64_t row = 0; row < row_count; ++row) {
        convert(count * pitch, source + rows[row], {converted + row * room});
      }
      shuffle(row_count ? converted : source, target, count, next.source);
    }
  });
  return true;
}

#else

bool shuffle_narrow_pixels(const Context&, const Args&, const Axes<kOperands>&, const Converter&) {
  return false;
}

#endif

}  // namespace qops::QOPS_ISA
