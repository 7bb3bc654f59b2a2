// Depth-first scheduling: finds chains of consecutive steps whose images are too large for the
// cache, and runs each chain on one band of rows at a time.
//
// In each band the last step computes some more rows, and every step before it as many as its
// readers then need. So early layers run ahead of late ones, and no row is computed twice.
#include <algorithm>
#include <cmath>
#include <map>

#include "plan.h"

namespace qops {
namespace {

constexpr int64_t kBandBytes = 2 << 20;  // The default band size per thread, up to kMostThreads.
constexpr int64_t kMostThreads = 8;
constexpr int64_t kLeastBands = 4;   // A tensor smaller than this many bands stays whole.
constexpr int64_t kRowMultiple = 4;  // The height of a Winograd output tile.

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
int64_t height(const Step& step) { return step.args.out.sizes[2]; }

int64_t bytes_of(const qops_tensor& t) {
  return t.sizes[0] * t.sizes[1] * t.sizes[2] * t.sizes[3] * element_size(t.dtype);
}

// Whether `t` is some of the channels of `whole`, with all of their pixels.
bool shares_rows(const qops_tensor& t, const View& whole) {
  if (whole.rank() != 4) return false;
  for (int dim = 0; dim < 4; ++dim) {
    if (dim != 1 && t.sizes[dim] != whole.sizes[dim]) return false;
    if (t.sizes[dim] > 1 && t.strides[dim] != whole.strides[dim]) return false;
  }
  const int64_t channel = std::max<int64_t>(whole.strides[1], 1) * element_size(t.dtype);
  return t.place.offset % channel == 0 && t.place.offset / channel + t.sizes[1] <= whole.sizes[1];
}

template <typename Visit>
void for_each_write(const Step& step, const Visit& visit) {
  for_each_image(step.args, [&](const qops_tensor& t, bool is_written) {
    if (is_written && t.place.buffer >= 0) visit(t);
  });
}

// Calls `visit(buffer, rows)` with what a step reads for these rows of its result.
template <typename Visit>
void for_each_read(const Step& step, Rows rows, const Visit& visit) {
  for_each_image(step.args, [&](const qops_tensor& t, bool is_written) {
    if (is_written || t.place.buffer < 0) return;
    visit(t.place.buffer, &t == &step.args.x ? rows_read(step, rows) : rows);
  });
}

// A step computes its output rows in multiples of this: its shuffle or integer upsampling factor.
int64_t granule(const Step& step) {
  if (step.kernel != Kernel::upsample) return step.args.shuffle;
  const int64_t rows = step.args.x.sizes[2];
  return height(step) % rows ? 1 : height(step) / rows;
}

class Scheduler {
 public:
  explicit Scheduler(Plan& plan)
      : plan_(plan),
        band_bytes_(plan.options.band_bytes > 0
                        ? plan.options.band_bytes
                        : kBandBytes * std::min<int64_t>(plan.options.threads, kMostThreads)) {}

  void form_chains() {
    for (int64_t begin = 0, end; begin < int64_t(plan_.steps.size());
         begin = std::max(end, begin + 1)) {
      for (end = begin; end < int64_t(plan_.steps.size()) && joins(begin, end);) ++end;
      add_chains(begin, end);
    }
  }

 private:
  // Whether step `i` can extend the chain that starts at step `begin`.
  bool joins(int64_t begin, int64_t i) const {
    Step& step = plan_.steps[i];
    const Args& args = step.args;
    // Each band must read some of `x`, and not padding alone.
    const bool reads_x = step.is_local && rows_read(step, {0, 1}).end > 0 &&
                         rows_read(step, {height(step) - 1, height(step)}).begin < args.x.sizes[2];
    int64_t largest = bytes_of(args.x);
    for_each_write(step, [&](const qops_tensor& t) { largest = std::max(largest, bytes_of(t)); });
    bool joins = reads_x && largest >= band_bytes_ &&
                 args.out.sizes[0] == plan_.steps[begin].args.out.sizes[0];
    // Whatever the chain writes exists only band by band, so this step must access it row for row.
    for_each_place(step.args, step.directions.data(), [&](const auto& used) {
      if (!joins || used.place.buffer < 0 || !is_written(used.place.buffer, begin, i + 1)) return;
      joins = false;
      for_each_image(args, [&](const qops_tensor& t, bool) {
        if (&t.place == &used.place) joins = shares_rows(t, plan_.buffers[t.place.buffer].whole);
      });
    });
    return joins;
  }

  bool is_written(int64_t buffer, int64_t begin, int64_t end) const {
    bool found = false;
    if (plan_.buffers[buffer].kind == Buffer::kInput) return found;
    for (int64_t i = std::max(begin, plan_.buffers[buffer].first); i < end && !found; ++i) {
      for_each_write(plan_.steps[i],
                     [&](const qops_tensor& t) { found |= t.place.buffer == buffer; });
    }
    return found;
  }

  // Whether a buffer is used only inside the chain, so that it needs to hold just one band.
  bool is_window(const Chain& chain, int64_t index) const {
    const Buffer& buffer = plan_.buffers[index];
    return buffer.kind == Buffer::kArena && chain.begin <= buffer.first && buffer.last < chain.end;
  }

  // The number of rows that each step must have computed when the last step has computed `done`.
  // `done` is negative in the first bands, in which only the early steps run.
  std::vector<int64_t> progress(const Chain& chain, int64_t done) const {
    const int64_t all = height(plan_.steps[chain.end - 1]);
    std::vector<int64_t> ends(chain.end - chain.begin);
    std::map<int64_t, int64_t> needed;
    for (int64_t i = chain.end - 1; i >= chain.begin; --i) {
      const Step& step = plan_.steps[i];
      const int64_t unit = granule(step);
      // A result that is needed outside the chain advances in proportion to the last step.
      const auto pace = int64_t(std::clamp(
          std::floor(double(done) * double(height(step)) / double(all)), -0x1p40, 0x1p41));
      int64_t end = INT64_MIN;
      for_each_write(step, [&](const qops_tensor& t) {
        const auto need = needed.find(t.place.buffer);
        if (need != needed.end()) end = std::max(end, need->second);
        if (need == needed.end() || !is_window(chain, t.place.buffer)) end = std::max(end, pace);
      });
      end = std::clamp(-floor_div(-end, unit) * unit, -(int64_t{1} << 40), height(step));
      ends[i - chain.begin] = std::max<int64_t>(end, 0);
      for_each_read(step, {end - 1, end}, [&](int64_t source, Rows rows) {
        int64_t& most = needed.try_emplace(source, rows.end).first->second;
        most = std::max(most, rows.end);
      });
    }
    return ends;
  }

  // Splits the chain into bands of `rows` rows of its last step. The first bands may be empty for
  // the late steps, while the early steps compute the rows that they must stay ahead by.
  void cut_bands(Chain& chain, int64_t rows) const {
    const int64_t all = height(plan_.steps[chain.end - 1]);
    const std::vector<int64_t> nothing(chain.end - chain.begin);
    int64_t done = 0;
    while (done > -all && progress(chain, done) != nothing) done -= rows;
    for (std::vector<int64_t> before = nothing; done < all;) {
      const std::vector<int64_t> ends = progress(chain, done += rows);
      std::vector<Rows>& band = chain.bands.emplace_back();
      for (size_t i = 0; i < ends.size(); ++i) band.push_back({before[i], ends[i]});
      before = ends;
    }
  }

  // Finds the chain's windows, and which rows each must hold during each band.
  void find_windows(Chain& chain) const {
    std::map<int64_t, Chain::Window> windows;
    for (size_t band = 0; band < chain.bands.size(); ++band) {
      const auto hold = [&](int64_t index, Rows rows) {
        if (!is_window(chain, index)) return;
        const Buffer& buffer = plan_.buffers[index];
        const int64_t row_bytes = buffer.bytes / buffer.whole.size(0) / buffer.whole.size(2);
        auto& held =
            windows
                .try_emplace(index,
                             Chain::Window{index, -1, row_bytes, buffer.first, buffer.last, {}})
                .first->second.held;
        held.resize(band + 1, {INT64_MAX, 0});
        held[band] = {std::min(held[band].begin, std::max<int64_t>(rows.begin, 0)),
                      std::max(held[band].end, rows.end)};
      };
      for (int64_t i = chain.begin; i < chain.end; ++i) {
        const Step& step = plan_.steps[i];
        const Rows rows = chain.bands[band][i - chain.begin];
        for_each_write(step, [&](const qops_tensor& t) { hold(t.place.buffer, rows); });
        if (rows.begin == height(step)) continue;
        for_each_read(step, {rows.begin, rows.begin + 1},
                      [&](int64_t source, Rows read) { hold(source, {read.begin, 0}); });
      }
    }
    for (auto& [_, window] : windows) chain.windows.push_back(std::move(window));
  }

  // The most rows that a window holds in any band, or with `of_halo` carries over to the next band.
  static int64_t most_rows(const Chain::Window& window, bool of_halo) {
    int64_t most = 0;
    for (size_t band = of_halo; band < window.held.size(); ++band) {
      most = std::max(most, window.held[band - of_halo].end - window.held[band].begin);
    }
    return most;
  }

  // Schedules the steps from `begin` to `end` in bands, if their images are large enough to gain.
  void add_chains(int64_t begin, int64_t end) {
    if (end - begin < 2) return;
    Chain chain{begin, end};
    int64_t largest = 0, lowest = INT64_MAX;
    for (int64_t i = begin; i < end; ++i) {
      for_each_write(plan_.steps[i], [&](const qops_tensor& t) {
        const int64_t buffer = t.place.buffer;
        if (is_window(chain, buffer)) largest = std::max(largest, plan_.buffers[buffer].bytes);
      });
      lowest = std::min(lowest, height(plan_.steps[i]) / granule(plan_.steps[i]));
    }
    if (largest / kLeastBands < band_bytes_) return;

    const int64_t images = plan_.steps[begin].args.out.sizes[0], all = height(plan_.steps[end - 1]);
    const int64_t image_bytes = largest / images;
    if (image_bytes / 2 < band_bytes_) {
      // The images are small and only the batch is large, so take a few whole images at a time.
      chain.images = std::max<int64_t>(band_bytes_ / image_bytes, 1);
      chain.bands.emplace_back();
      for (int64_t i = begin; i < end; ++i) chain.bands[0].push_back({0, height(plan_.steps[i])});
    } else {
      // Round the band height so that even the chain's shortest image gets whole Winograd tiles,
      // and enough rows to repay staging its halo.
      const int64_t unit = kRowMultiple * std::max<int64_t>((all + lowest / 2) / lowest, 1);
      cut_bands(chain, std::max<int64_t>(all / (image_bytes / band_bytes_) / unit, 2) * unit);
    }
    find_windows(chain);

    // All halos are live at once. If they outweigh the largest intermediate value, as in a very
    // deep chain on a short image, split the chain in two.
    double halos = 0;
    for (const auto& window : chain.windows)
      halos += double(most_rows(window, true) * window.row_bytes);
    if (halos > double(largest)) {
      add_chains(begin, (begin + end) / 2);
      return add_chains((begin + end) / 2, end);
    }
    shrink_buffers(chain);
    plan_.chains.push_back(std::move(chain));
  }

  // Shrinks each window's buffer to one band, laid out so that each row is contiguous, and adds its
  // halo buffer. Every other buffer that the chain uses must stay live for the whole chain.
  void shrink_buffers(Chain& chain) {
    for (size_t i = 0; i < chain.windows.size(); ++i) {
      Chain::Window& window = chain.windows[i];
      const Buffer halo{
          Buffer::kArena, 0,           {},           most_rows(window, true) * window.row_bytes,
          false,          chain.begin, chain.end - 1};
      window.halo = int64_t(plan_.buffers.size());
      plan_.buffers.push_back(halo);
      Buffer& buffer = plan_.buffers[window.buffer];
      buffer.window = int64_t(i);
      buffer.bytes = chain.images * most_rows(window, false) * window.row_bytes;
    }
    for (int64_t i = chain.begin; i < chain.end; ++i) {
      for_each_place(plan_.steps[i].args, nullptr, [&](const auto& used) {
        if (used.place.buffer < 0 || plan_.buffers[used.place.buffer].window >= 0) return;
        Buffer& buffer = plan_.buffers[used.place.buffer];
        buffer.first = std::min(buffer.first, chain.begin),
        buffer.last = std::max(buffer.last, chain.end - 1);
      });
      for_each_image(plan_.steps[i].args, [&](qops_tensor& t, bool) {
        if (t.place.buffer < 0 || plan_.buffers[t.place.buffer].window < 0) return;
        const Buffer& buffer = plan_.buffers[t.place.buffer];
        const View& whole = buffer.whole;
        const Sizes sizes{1, whole.size(1), most_rows(chain.windows[buffer.window], false),
                          whole.size(3)};
        const View band = View::dense(sizes, whole.dtype,
                                      whole.strides[1] == 1 ? kChannelsLast : Order{0, 2, 1, 3});
        t.place.offset = t.place.offset / std::max<int64_t>(whole.strides[1], 1) * band.strides[1];
        std::copy_n(band.strides.begin(), 4, t.strides);
      });
    }
  }

  Plan& plan_;
  const int64_t band_bytes_;
};

}  // namespace

Rows rows_read(const Step& step, Rows rows) {
  const Args& args = step.args;
  if (step.kernel == Kernel::upsample) {
    // Negative rows map linearly to negative source rows, without clamping, so that the scheduler
    // can start the earlier steps ahead of this one.
    const auto source = [&](int64_t row) {
      if (row < 0) return int64_t(std::max(std::floor(double(row) * args.steps[0]), -0x1p40));
      return std::min(int64_t(std::floor(source_position(args, 0, row))), args.x.sizes[2] - 1);
    };
    const int64_t behind = args.mode == QOPS_BICUBIC, ahead = behind + (args.mode >= QOPS_BILINEAR);
    return {source(rows.begin) - behind, source(rows.end - 1) + 1 + ahead};
  }
  const qops_window& w = args.window;
  const auto top = [&](int64_t row) {
    return floor_div(row, args.shuffle) * w.stride[0] - w.padding[0];
  };
  return {top(rows.begin), top(rows.end - 1) + (w.size[0] - 1) * w.dilation[0] + 1};
}

void form_chains(Plan& plan) { Scheduler(plan).form_chains(); }

}  // namespace qops
