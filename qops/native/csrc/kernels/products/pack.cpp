#include "pack.h"

#include "fingerprint.h"
#include "parallel.h"
#include "scratch.h"

namespace qops::QOPS_ISA::products {
namespace {

// Adds each lane's weights to `total`. Only byte operands need these sums.
QOPS_INLINE Sums add_weights(Sums total, Sums weights) {
  return kByteOperands ? dot(total, Sums{} + 0x01010101, weights) : total;
}

// Packs a panel one weight at a time. This slow path takes any layout and any `Reading`.
void pack_filters(const Product& product, const Panels& panels, const Steps& steps, int64_t image,
                  Panel panel, Sums* target) {
  const auto [_, inputs, height, width] = product.weight.sizes;
  const int64_t* strides = product.weight.strides;
  const int vectors = steps.vectors(panel), depth = int(steps.depth());
  const int depth_bits = __builtin_ctz(depth);
  std::fill_n(target, kPanelVectors + vectors * steps.count(), Sums{});
  for (int slot = 0; slot < panel.width; ++slot) {
    const int64_t channel = panels.channel(panel.first + slot);
    const Encoding encode = Encoding::of_weights(product.weight, channel);
    const Column column(target + kPanelVectors, vectors, steps.count(),
                        slot / steps.vector_channels());
    const int first_place = slot % steps.vector_channels() * depth;
    const auto put = [&](int64_t position, uint8_t byte) {
      uint8_t* step = reinterpret_cast<uint8_t*>(&column[position >> depth_bits]);
      const int64_t place = first_place + (position & (depth - 1));
      store(step + place * sizeof(Operand), encode(Operand{byte}));
    };
    for (int64_t i = 0; i < height; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        const int64_t run = steps.per_run() * depth;
        int64_t position = steps.joins_taps() ? i * run + j * inputs : (i * width + j) * run;
        if (steps.reading() == Reading::kOwnLane)
          position = (i / depth * width + j) * depth + i % depth;
        const uint8_t* tap = product.filter(image, channel) + i * strides[2] + j * strides[3];
        for (int64_t c = 0; c < inputs; ++c) put(position + c, tap[c * strides[1]]);
      }
    }
  }
  for (int v = 0; v < vectors; ++v) {
    const Column column(target + kPanelVectors, vectors, steps.count(), v);
    for (int64_t s = 0; s < steps.count(); ++s) target[v] = add_weights(target[v], column[s]);
  }
}

// One stage of `transpose_lanes`: two rows exchange their off-diagonal blocks of kDistance lanes.
template <int kDistance, bool kSecond>
struct SwapBlocks {
  static constexpr uint32_t at(int lane) {
    return (lane & kDistance ? kLanes + lane - kDistance : lane) + (kSecond ? kDistance : 0);
  }
};

template <int kDistance = kLanes / 2>
QOPS_INLINE void transpose_lanes(Sums (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Sums a = rows[i], b = rows[i + kDistance];
    rows[i] = select_lanes<SwapBlocks<kDistance, false>>(a, b);
    rows[i + kDistance] = select_lanes<SwapBlocks<kDistance, true>>(a, b);
  }
  if constexpr (kDistance > 1) transpose_lanes<kDistance / 2>(rows);
}

// Encodes vectors of stored weights, one lane for each channel, writes them to a `Column`, and
// keeps the sum of each lane's weights.
class ColumnWriter {
 public:
  ColumnWriter(const Product& product, const Steps& steps, Panel panel, int vector, Sums* target)
      : column_(target + kPanelVectors, panel.vectors(), steps.count(), vector),
        last_step_(steps.count() - 1),
        flip_(Encoding::of_weights(product.weight, 0).flip) {
    const int unused = int(steps.count() * kLaneDepth - product.depth());
    last_mask_ = ~uint32_t{0} >> (8 * sizeof(Operand) * unused);
    if (kByteOperands) return;
    for (int lane = 0; lane < std::min(kLanes, panel.width - vector * kLanes); ++lane) {
      const int64_t channel = panel.first + vector * kLanes + lane;
      zeros_[lane] = Encoding::of_weights(product.weight, channel).zero * 0x10001u;
    }
  }

  QOPS_INLINE void write(int64_t step, Sums bytes) {
    Sums weights = Sums(Operands(bytes) ^ flip_);
    if (!kByteOperands) weights = Sums(Operands(weights) - Operands(zeros_));
    if (step == last_step_) weights &= last_mask_;
    column_[step] = weights;
    total_ = add_weights(total_, weights);
  }

  Sums total() const { return total_; }

 private:
  Sums zeros_{}, total_{};
  Column column_;
  int64_t last_step_;
  uint32_t last_mask_;
  Operand flip_;
};

// Packs a matrix in which each output channel's weights are contiguous, as in a linear layer, by
// transposing square blocks in registers.
void pack_rows(const Product& product, const Steps& steps, int64_t image, Panel panel,
               Sums* target) {
  const int64_t depth = product.depth(), stride = product.weight.strides[0];
  for (int v = 0; v < panel.vectors(); ++v) {
    ColumnWriter writer(product, steps, panel, v, target);
    const uint8_t* first = product.filter(image, panel.first + v * kLanes);
    const int last_row = std::min(kLanes, panel.width - v * kLanes) - 1;
    int64_t k = 0;
    Sums rows[kLanes];
    for (; last_row == kLanes - 1 && k + kVectorDepth <= depth; k += kVectorDepth) {
      const uint8_t* row = first + k;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i, row += stride) {
        rows[i] = Sums(load_operands(row));
        __builtin_prefetch(row + kLanes * stride, 0, 2);
      }
      transpose_lanes(rows);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) writer.write(k / kLaneDepth + i, rows[i]);
    }
    for (; k < depth; k += kVectorDepth) {
      const int64_t count = std::min<int64_t>(kVectorDepth, depth - k);
      Sums edge[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        edge[i] = Sums(to_operands(load_first(first + std::min(i, last_row) * stride + k, count)));
      }
      transpose_lanes(edge);
      for (int i = 0; i * kLaneDepth < count; ++i) writer.write(k / kLaneDepth + i, edge[i]);
    }
    target[v] = writer.total();
  }
}

// Packs a matrix that is contiguous along the output channels, as the right side of `mm` is.
void pack_columns(const Product& product, const Steps& steps, int64_t image, Panel panel,
                  Sums* target) {
  const int64_t last = product.depth() - 1, stride = product.weight.strides[1];
  for (int v = 0; v < panel.vectors(); ++v) {
    ColumnWriter writer(product, steps, panel, v, target);
    const uint8_t* first = product.filter(image, panel.first + v * kLanes);
    const int lanes = std::min(kLanes, panel.width - v * kLanes);
    for (int64_t step = 0; step < steps.count(); ++step) {
      Sums bytes{};
      for (int d = 0; d < kLaneDepth; ++d) {
        const uint8_t* row = first + std::min(step * kLaneDepth + d, last) * stride;
        uint8_t partial[kVectorBytes];
        if (lanes < kLanes) store(partial, load_first(row, lanes));
        bytes |= Sums(widen_bytes(lanes < kLanes ? partial : row)) << (8 * sizeof(Operand) * d);
      }
      writer.write(step, bytes);
    }
    target[v] = writer.total();
  }
}

bool is_matrix(const Product& product, const Panels& panels, const Steps& steps) {
  return steps.reading() == Reading::kOneLane && panels.phases() == 1 &&
         product.depth() == product.weight.sizes[1];
}

}  // namespace

Steps::Steps(const Product& product, Reading reading) : reading_(reading) {
  const auto [_, inputs, height, width] = product.weight.sizes;
  depth_ = kLaneDepth * (reading == Reading::kSplitLanes ? kSplit : 1);
  if (reading == Reading::kOwnLane) {
    // A depthwise step covers a few taps from one column of the window.
    joins_taps_ = false, per_run_ = 1, count_ = ceil_div(height, depth_) * width;
    return;
  }
  joins_taps_ = product.window.dilation[1] == 1 && inputs % depth_ != 0;
  per_run_ = ceil_div(joins_taps_ ? width * inputs : inputs, depth_);
  count_ = per_run_ * (joins_taps_ ? height : height * width);
}

Steps Steps::cheapest(const Context& context, const Product& product) {
  Steps whole(product, Reading::kOneLane), split(product, Reading::kSplitLanes);
  if (context.forced != kTiles) whole.matrix_steps_ = MatrixUnit::steps_at_once(whole.per_run_);
  const int64_t channels = product.channels() / product.groups;
  const bool splits = kSplit > 1 && !kHasShortSums && channels <= kSplitChannels * kStripVectors;
  return splits && split.cost(channels) < whole.cost(channels) ? split : whole;
}

double Steps::cost(int64_t channels) const {
  const int64_t vectors = ceil_div(channels, vector_channels());
  const int64_t adding_lanes = reading_ == Reading::kSplitLanes ? 5 * vectors : 0;
  // A matrix unit does `matrix_steps_` steps in about the time of two ordinary ones.
  const double speed = std::max(matrix_steps_ / 2, 1);
  return double(count_) * step_cost(vectors) / speed + double(adding_lanes);
}

PackedWeights::PackedWeights(const Context& context, const Product& product, const Panels& panels,
                             const Steps& steps, const ShortPlan& plan)
    : product_(product),
      panels_(panels),
      steps_(steps),
      plan_(plan),
      panel_vectors_(kPanelVectors + steps.vectors(panels[0]) * steps.count()) {
  const qops_tensor& weight = product.weight;
  // `pack_rows` costs no more than fingerprinting the weights and then reading a cached copy, so
  // such a matrix is cached only if it is constant.
  const bool packs_quickly = is_matrix(product, panels, steps) && weight.strides[1] == 1;
  if ((packs_quickly && !product.is_constant) || !is_cacheable(product)) return;

  const auto fill = [&](void* target) {
    parallel_for(context, panels.count(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        pack(0, i, static_cast<Sums*>(target) + i * panel_vectors_);
      }
    });
  };
  const int format = 2 * int(steps.reading()) + steps.joins_taps() +
                     8 * bool(steps.matrix_steps()) + (plan.weight_offset << 8);
  cached_ = packed_copy(context, product, panels, format, panels.count() * panel_bytes(), fill);
}

void PackedWeights::pack(int64_t image, int64_t index, Sums* target) const {
  const bool matrix = is_matrix(product_, panels_, steps_);
  std::fill_n(target, kPanelVectors, Sums{});
  if (matrix && product_.weight.strides[1] == 1) {
    pack_rows(product_, steps_, image, panels_[index], target);
  } else if (matrix && product_.weight.strides[0] == 1) {
    pack_columns(product_, steps_, image, panels_[index], target);
  } else {
    pack_filters(product_, panels_, steps_, image, panels_[index], target);
  }
  Sums* const strips = target + kPanelVectors;
  const int vectors = steps_.vectors(panels_[index]);
  if (steps_.matrix_steps()) MatrixUnit::arrange(strips, vectors, steps_.count());
  if (const uint8_t offset = plan_.weight_offset; kHasShortSums && offset) {
    for (Sums *v = strips, *end = v + vectors * steps_.count(); v < end; ++v) {
      *v = Sums(Bytes(*v) + offset);
    }
  }
}

void PackedWeights::look_ahead(int64_t image, int64_t index, Lookahead& lookahead) const {
  const Panel panel = panels_[index];
  if (cached_) {
    lookahead.add(static_cast<const Sums*>(cached_.get()) + index * panel_vectors_, panel_bytes());
  } else if (product_.weight.strides[0] == product_.depth()) {
    lookahead.add(product_.filter(image, panel.first), panel.width * product_.depth());
  }
}

PackedWeights::Reader::Reader(const PackedWeights& weights) : weights_(weights) {
  const uint32_t centre = kSignedCodes ? 0x80 : weights.plan_.centre;
  for (int i = 0; i < weights.product_.bytes(); ++i) {
    zeros_[i] = kByteOperands ? unsigned_zero(weights.product_.byte(i)) - centre : 0;
  }
  if (weights.cached_) return;
  const int64_t count = weights.panels_.count();
  capacity_ = count <= kMostKept && weights.stay_close() ? count : weights.panels_.per_slab();
  kept_ = scratch<Sums>(capacity_ * weights.panel_vectors_);
  std::fill_n(held_, capacity_, -1);
}

Microkernel PackedWeights::Reader::microkernel(int64_t image, int64_t index,
                                               const int32_t* step_offsets, int byte) {
  const Steps& steps = weights_.steps_;
  const Panel shape = weights_.panels_[index];
  const Sums* packed = panel(image, index);
  Microkernel kernel{steps.reading(), steps.vectors(shape), shape.pitch, packed + kPanelVectors,
                     step_offsets,    steps.count(),        {}};
  // Byte operands still include their zero point, so each sum starts at minus that zero point times
  // the sum of its weights.
  for (int v = 0; v < kPanelVectors; ++v) kernel.initial[v] = -packed[v] * zeros_[byte];
  return kernel;
}

const Sums* PackedWeights::Reader::panel(int64_t image, int64_t index) {
  const int64_t size = weights_.panel_vectors_;
  if (weights_.cached_) return static_cast<const Sums*>(weights_.cached_.get()) + index * size;
  if (!weights_.product_.weight_image_stride) image = 0;
  const int64_t place = capacity_ > 1 ? index : 0,
                wanted = image * weights_.panels_.count() + index;
  if (std::exchange(held_[place], wanted) != wanted)
    weights_.pack(image, index, kept_ + place * size);
  return kept_ + place * size;
}

}  // namespace qops::QOPS_ISA::products
