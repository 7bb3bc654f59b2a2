#include "row_product.h"

#include "fingerprint.h"
#include "parallel.h"

namespace qops::QOPS_ISA::products {
namespace {

// The offset that makes signed codes unsigned where `dot` needs that. The initial sums cancel it.
constexpr int32_t kShift = kOperandKind == OperandKind::kUnsignedBytes ? 128 : 0;

// This file's cache format, distinct from those of pack.cpp, which may share a weight's cache.
constexpr int kFormat = 1 << 16;

// The number of 16-bit weights that a core's own cache is likely to hold.
constexpr int64_t kCachedWords = 256 << 10;

QOPS_INLINE Sums widen_weights(const int8_t* weights) {
#if defined(__AVX512F__)
  return Sums(_mm512_cvtepi8_epi16(load<__m256i>(weights)));
#elif defined(__AVX2__)
  return Sums(_mm256_cvtepi8_epi16(load<__m128i>(weights)));
#else
  using Signed = int8_t __attribute__((vector_size(kVectorBytes / 2)));
  return Sums(__builtin_convertvector(load<Signed>(weights), Words));
#endif
}

}  // namespace

RoundedRows::RoundedRows(int64_t capacity, int64_t depth)
    : pitch_(round_up(depth, kLanes)), operands_(scratch<Operand>(capacity * pitch_)) {
  for (int64_t i = 0; i < capacity; ++i) places_[i] = int32_t(i * pitch_ * sizeof(Operand));
}

void RoundedRows::set(int64_t index, FloatRow row) {
  using Narrow = Operand __attribute__((vector_size(kLanes * sizeof(Operand))));
  Range range;
  range.add(row);
  const float largest = std::max(range.reach(), 0x1p-100f), inverse = 127 / largest;
  Operand* const target = &operands_[index * pitch_];
  Sums total{};
  row.each([&](int64_t i, Floats values) {
    const Sums codes = Sums(round_to_ints(values * inverse));
    total += codes;
    store(target + i, __builtin_convertvector(codes + kShift, Narrow));
  });
  scales_[index] = largest / 127;
  totals_[index] = 0;
  for (int lane = 0; lane < kLanes; ++lane) totals_[index] += total[lane];
}

PackedMatrix::PackedMatrix(const Context& context, const Matrix& matrix, bool gates, int64_t rows)
    : weight_(matrix.weight),
      gates_(gates),
      is_narrow_(kLanes > 4 && !kByteOperands && rows == 1 &&
                 weight_.sizes[0] * weight_.sizes[1] > kCachedWords),
      panels_(ceil_div(weight_.sizes[0], kPanel)),
      steps_(ceil_div(weight_.sizes[1], kLaneDepth)),
      columns_(scratch<Columns>(panels_)) {
  for (size_t step = 0; step < steps_.size(); ++step) steps_[step] = int32_t(4 * step);
  for (int64_t panel = 0; panel < panels_; ++panel) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const auto read = [channels = span(panel, v)](const qops_vector& vector) {
        float lanes[kLanes] = {};
        read_elements(vector, channels.first, channels.count, lanes);
        return load<Floats>(lanes);
      };
      columns_[panel].scale[v] = read(weight_.scale);
      columns_[panel].bias[v] = read(matrix.bias);
      columns_[panel].zero[v] = round_to_ints(clamp(read(weight_.zero_point), -65536, 65536));
    }
  }

  const auto fill = [&](void* target) {
    parallel_for(context, panels_, 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        pack(i, static_cast<Sums*>(target) + i * panel_vectors());
    });
  };
  Product product{};
  static_cast<Matrix&>(product) = matrix;
  const int64_t bytes = panels_ * panel_vectors() * kVectorBytes;
  if (is_cacheable(product)) {
    packed_ = packed_copy(context, product, Panels(product, 1), kFormat + gates + 2 * is_narrow_,
                          bytes, fill);
  } else {
    packed_ = {std::shared_ptr<void>(), take_scratch(bytes)};
    fill(packed_.get());
  }
}

PackedMatrix::Span PackedMatrix::span(int64_t panel, int vector) const {
  const int64_t group = weight_.sizes[0] / (gates_ ? kPanelVectors : 1);
  const int64_t start = gates_ ? panel * kLanes : panel * kPanel + vector * kLanes;
  return {start + (gates_ ? vector * group : 0),
          int(std::clamp<int64_t>(group - start, 0, kLanes))};
}

void PackedMatrix::pack(int64_t panel, Sums* target) const {
  const int64_t depth = weight_.sizes[1], stride = weight_.strides[1];
  std::fill_n(target, panel_vectors(), Sums{});
  for (int v = 0; v < kPanelVectors; ++v) {
    const Column column(target + kPanelVectors, kPanelVectors, steps_.size(), v);
    const Span channels = span(panel, v);
    for (int lane = 0; lane < channels.count; ++lane) {
      const auto* codes = reinterpret_cast<int8_t*>(address(weight_, channels.first + lane, 0, 0));
      int32_t total = 0;
      for (int64_t k = 0; k < depth; ++k) {
        total += codes[k * stride];
        if (is_narrow_) {
          auto* const bytes = reinterpret_cast<int8_t*>(target + kPanelVectors);
          bytes[2 * (k / 2 * kPanel + v * kLanes + lane) + k % 2] = codes[k * stride];
          continue;
        }
        uint8_t* const step = reinterpret_cast<uint8_t*>(&column[k / kLaneDepth]);
        store(step + 4 * lane + k % kLaneDepth * sizeof(Operand), Operand(codes[k * stride]));
      }
      target[v][lane] = uint32_t(-kShift * total);
    }
  }
}

void PackedMatrix::sum(const RoundedRows& rows, int64_t count, int64_t panel, int64_t step,
                       Block& block) const {
  const Sums* packed = static_cast<const Sums*>(packed_.get()) + panel * panel_vectors();
  if (is_narrow_) {
    Sums sums[kPanelVectors] = {};
    const auto* weights = reinterpret_cast<const int8_t*>(packed + kPanelVectors);
    for (size_t s = 0; s < steps_.size(); ++s, weights += 2 * kPanel) {
      const Sums codes = load<uint32_t>(rows.operands_ + kLaneDepth * s) + Sums{};
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[v] += dot_halves(codes, widen_weights(weights + 2 * v * kLanes));
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) block.vectors[v] = sums[v];
    return;
  }
  Microkernel kernel{Reading::kOneLane, kPanelVectors,          kPanel, packed + kPanelVectors,
                     steps_.data(),     int64_t(steps_.size()), {}};
  std::copy_n(packed, kPanelVectors, kernel.initial);
  Lookahead lookahead;
  if (count > kFewRows && step) {
    lookahead.add(packed + step * panel_vectors(), panel_vectors() * kVectorBytes);
  }
  kernel(rows.operands_, rows.places_, count, block.sums(), lookahead);
}

}  // namespace qops::QOPS_ISA::products
