// Fetching the next block's cache lines, a few at a time, while this block is worked on.
#pragma once

#include "axes.h"
#include "scratch.h"

namespace qops::QOPS_ISA {

constexpr int64_t kLineBytes = 64;

// Hardware prefetchers follow a few long sequential runs, but not a block of many short runs, nor
// passes that alternate between reading and writing. This class prefetches those in software.
class Prefetcher {
 public:
  static constexpr int kTensors = 2;

  // Lists the cache lines of one block of `tensor`, to be fetched over `steps` calls of `advance`.
  void plan(int tensor, const Axes<1>& block, int64_t element_size, int64_t steps) {
    Axes<1> lines;
    for (Axis<1> axis : block.simplified(0)) {
      const int64_t stride = axis.strides[0] *= element_size;
      if (stride < kLineBytes) axis = {ceil_div(axis.size * stride, kLineBytes), {kLineBytes}};
      if (stride) lines.push_back(axis);
    }
    Stream& stream = streams_[tensor];
    stream.per_step = round_up(ceil_div(lines.count(), steps), kUnroll);
    stream.first = scratch<int64_t>(lines.count() + stream.per_step);
    stream.end = stream.first + lines.count();
    lines.list_offsets(0, stream.first);
    std::fill_n(stream.end, stream.per_step, 0);
  }

  void start(int tensor, const uint8_t* block) {
    streams_[tensor].block = block;
    streams_[tensor].next = streams_[tensor].first;
  }

  void advance() {
    for (Stream& stream : streams_) {
      if (stream.next >= stream.end) continue;
      const int64_t* offsets = stream.next;
      for (stream.next += stream.per_step; offsets < stream.next; offsets += kUnroll) {
        for (int i = 0; i < kUnroll; ++i) __builtin_prefetch(stream.block + offsets[i]);
      }
    }
  }

 private:
  static constexpr int kUnroll = 4;

  struct Stream {
    const uint8_t* block;
    int64_t *first, *next, *end;
    int64_t per_step;
  };

  Stream streams_[kTensors];
};

}  // namespace qops::QOPS_ISA
