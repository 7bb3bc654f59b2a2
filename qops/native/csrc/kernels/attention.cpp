// Attention with an online softmax, as in FlashAttention, on blocks of keys that stay in L1 cache.
//
// Both matrix products multiply 16-bit integers. A query's softmax weights are scaled so that the
// largest in each block fills 15 bits, so their rounding error is far below one quantization step
// of an 8-bit result. A 16-bit code is multiplied one byte at a time, so that no sum overflows.
#include <cfloat>

#include "epilogue_writer.h"
#include "parallel.h"
#include "products/dot.h"
#include "row_windows.h"

namespace qops::QOPS_ISA {
namespace {

using products::Operand, products::Sums;

// The microkernel computes a tile of `kRows` by `kColumns` sums, and a block of scores is
// `kQueries` by `kKeys`.
constexpr int64_t kRows = kLanes == 16 ? 8 : 4;
constexpr int64_t kColumns = 2 * kLanes;
constexpr int64_t kQueries = 32, kKeys = 64;
constexpr float kFullWeight = 32767;  // A softmax weight of 1, as a 16-bit integer.

// exp(x) for x <= 0, with a relative error below 3e-6. It propagates NaN, and never quite reaches
// 0. It is exactly 1 at 0, or else the running sums would shrink a little with every block of keys.
QOPS_INLINE Floats exp_nonpositive(Floats x) {
  constexpr float kOnesPlace = 1.5f * (1 << 23) + 127;
  x = max(splat(-60.0f), x * 1.44269504f);
  const Floats shifted = x + kOnesPlace, r = x - (shifted - kOnesPlace);
  Floats sum = splat(9.582853e-3f);
  for (float term : {5.590643e-2f, 0.2402410f, 0.6931242f, 1.0f}) {
    sum = multiply_add(sum, r, splat(term));
  }
  return sum * Floats(Sums(shifted) << 23);
}

// Reduces the lanes of `v` to one number with `join`.
template <int kDistance = kLanes / 2, typename Join>
QOPS_INLINE float fold_lanes(Floats v, const Join& join) {
  v = join(v, Floats(products::swap_lanes<kDistance>(Sums(v))));
  if constexpr (kDistance > 1) return fold_lanes<kDistance / 2>(v, join);
  return v[0];
}

// The microkernel of both products. Multiplies `kRows` rows of `left`, each `count` pairs of int16,
// by `kColumns` packed columns, and calls `take(row, column, sums)` with each vector of sums.
template <typename Take>
QOPS_INLINE void multiply(const uint32_t* left, int64_t stride, const Sums* right, int64_t count,
                          const Take& take) {
  Sums sums[kRows][2] = {};
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Sums pair = load<uint32_t>(left + row * stride + i) + Sums{};
      sums[row][0] = products::dot(sums[row][0], pair, right[2 * i]);
      sums[row][1] = products::dot(sums[row][1], pair, right[2 * i + 1]);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    take(row, 0, to_floats(Ints(sums[row][0]))), take(row, kLanes, to_floats(Ints(sums[row][1])));
  }
}

using products::bytes_of;

// Converts one byte of the codes in a tensor's rows to 16-bit operands, and subtracts that byte of
// their zero point. Byte 0 is the low one.
class Widener {
 public:
  Widener(const qops_tensor& t, int byte)
      : t_(t), byte_(byte), encode_(products::Encoding::of_codes(products::byte_of(t, byte))) {}

  // Converts one token's row, and appends a 0 that completes the last pair if the length is odd.
  void operator()(int64_t batch, int64_t head, int64_t token, Operand* target) const {
    const uint8_t* row = address(t_, batch, head, token) + byte_;
    const int64_t count = t_.sizes[3], stride = t_.strides[3] * bytes_of(t_);
    if (stride == 1 && count >= products::kVectorDepth) {
      for_each_span<products::kVectorDepth>(
          count, [&](int64_t i) { store(target + i, encode_(products::load_operands(row + i))); });
    } else {
      for (int64_t i = 0; i < count; ++i) target[i] = encode_(Operand{row[i * stride]});
    }
    target[count] = 0;
  }

 private:
  const qops_tensor& t_;
  const int byte_;
  const products::Encoding encode_;
};

// One thread's buffers, and its work on one block of queries at a time.
class Attender {
 public:
  explicit Attender(const Args& a)
      : a_(a),
        keys_(a.factor.sizes[2]),
        pairs_(ceil_div(a.x.sizes[3], 2)),
        width_(round_up(a.out.sizes[3], kColumns)),
        pitch_(round_up(a.out.sizes[3], kVectorBytes)),
        factor_(a.score_scale * float(element(a.x.scale) * element(a.factor.scale))),
        sums_(scratch<float>(kQueries * pitch_)),
        gains_(scratch<float>(pitch_)),
        finish_(float(element(a.slope.scale)), INFINITY, kNoEpilogue, a.out) {
    for (int byte = 0; byte < bytes_of(a.x); ++byte) {
      queries_[byte] = scratch<uint32_t>(kQueries * (pairs_ + 1));
    }
    for (int byte = 0; byte < bytes_of(a.factor); ++byte) {
      packed_keys_[byte] = scratch<Sums>(ceil_div(keys_, kColumns) * 2 * pairs_);
    }
    for (int byte = 0; byte < bytes_of(a.slope); ++byte) {
      packed_values_[byte] = scratch<Sums>(round_up(keys_, kKeys) / kColumns * width_);
    }
  }

  // Computes the results for up to `kQueries` queries of one head, from the query `first` on.
  void run(int64_t batch, int64_t head, int64_t first) {
    const int64_t kv_head = head / (a_.x.sizes[1] / a_.factor.sizes[1]);
    if (batch != batch_ || kv_head != kv_head_) {
      for (int byte = 0; byte < bytes_of(a_.factor); ++byte) pack_keys(batch, kv_head, byte);
      for (int byte = 0; byte < bytes_of(a_.slope); ++byte) pack_values(batch, kv_head, byte);
    }
    batch_ = batch, kv_head_ = kv_head, head_ = head, first_ = first;
    count_ = std::min(kQueries, a_.x.sizes[2] - first);
    const int64_t rows = round_up(count_, kRows);
    for (int byte = 0; byte < bytes_of(a_.x); ++byte) {
      const Widener widen(a_.x, byte);
      for (int64_t row = 0; row < rows; ++row) {
        widen(batch, head, first + std::min(row, count_ - 1), operands_[0]);
        std::memcpy(queries_[byte] + row * pairs_, operands_[0], 4 * pairs_);
      }
    }
    std::fill_n(sums_, rows * pitch_, 0);
    std::fill_n(totals_, kQueries, Floats{});
    std::fill_n(running_max_, kQueries, -FLT_MAX), std::fill_n(block_max_, kQueries, 0);
    const int64_t end = a_.is_causal ? std::min(keys_, first + count_) : keys_;
    for (int64_t key = 0; key < end; key += kKeys) {
      const int64_t columns = round_up(std::min(kKeys, end - key), kColumns);
      score(key, columns, rows);
      update_softmax(key, columns, rows);
      add_values(key, columns, rows);
    }
    finish();
  }

 private:
  // Packs one head's keys for `multiply`, which reads a pair of int16 from each lane. Each key takes
  // one of the `kColumns` lanes, and its pairs are adjacent features.
  void pack_keys(int64_t batch, int64_t head, int byte) {
    const Widener widen_key(a_.factor, byte);
    auto* words = reinterpret_cast<uint8_t*>(packed_keys_[byte]);
    for (int64_t key = 0; key < round_up(keys_, kColumns); ++key) {
      if (key < keys_) widen_key(batch, head, key, operands_[0]);
      uint8_t* lane = words + 4 * (key / kColumns * kColumns * pairs_ + key % kColumns);
      for (int64_t i = 0, count = pairs_; i < count; ++i) {
        std::memcpy(lane + 4 * kColumns * i, operands_[0] + 2 * i, 4);
      }
    }
  }

  // A value's feature is paired with the same feature `kLanes` tokens later, which matches the order
  // in which `paired` stores the weights.
  void pack_values(int64_t batch, int64_t head, int byte) {
    const Widener widen_value(a_.slope, byte);
    for (int64_t pair = 0; pair < round_up(keys_, kColumns) / 2; ++pair) {
      for (const int half : {0, 1}) {
        const int64_t key = pair / kLanes * kColumns + half * kLanes + pair % kLanes;
        widen_value(batch, head, std::min(key, keys_ - 1), operands_[half]);
      }
      Sums* block = packed_values_[byte] + pair / (kKeys / 2) * (kKeys / kColumns) * width_;
      for (int64_t i = 0; i < width_ / kColumns; ++i) {
        const auto of = [&](int half) { return load<Words>(operands_[half] + i * kColumns); };
        const Bytes low = Bytes(zip<false>(of(0), of(1))), high = Bytes(zip<true>(of(0), of(1)));
        Sums* target = block + i * kKeys + pair % (kKeys / 2) * 2;
        target[0] = Sums(zip_parts<false>(low, high)), target[1] = Sums(zip_parts<true>(low, high));
      }
    }
  }

  // Fills `scores_` with the scaled dot products of the queries and one block of keys.
  void score(int64_t key, int64_t columns, int64_t rows) {
    score_bytes<false>(0, 0, key, columns, rows);
    for (int i = 1, count = bytes_of(a_.x); i < count * bytes_of(a_.factor); ++i) {
      score_bytes<true>(i % count, i / count, key, columns, rows);
    }
  }

  template <bool kAdds>
  void score_bytes(int query_byte, int key_byte, int64_t key, int64_t columns, int64_t rows) {
    const float factor = factor_ * float(1 << 8 * (query_byte + key_byte));
    for (int64_t row = 0; row < rows; row += kRows) {
      const uint32_t* queries = queries_[query_byte] + row * pairs_;
      for (int64_t column = 0; column < columns; column += kColumns) {
        const Sums* keys = packed_keys_[key_byte] + (key + column) / kLanes * pairs_;
        multiply(queries, pairs_, keys, pairs_, [&](int i, int j, Floats sums) {
          float* place = scores_[row + i] + column + j;
          store(place, kAdds ? load<Floats>(place) + sums * factor : sums * factor);
        });
      }
    }
  }

  void add_mask(const qops_tensor& t, int64_t key, int64_t count) {
    const uint8_t* first = address(t, batch_ % t.sizes[0], head_, first_, key);
    for (int64_t row = 0; row < count_; ++row) {
      const float* added = reinterpret_cast<const float*>(first) + row * t.strides[2];
      float* scores = scores_[row];
      int64_t i = 0;
      for (; t.strides[3] == 1 && i + kLanes <= count; i += kLanes) {
        store(scores + i, load<Floats>(scores + i) + load<Floats>(added + i));
      }
      for (; i < count; ++i) scores[i] += added[i * t.strides[3]];
    }
  }

  // Masks a block's scores and turns them into 16-bit softmax weights, relative to the block's
  // maximum. Also finds the factors that bring this block and the earlier sums to the new maximum.
  void update_softmax(int64_t key, int64_t columns, int64_t rows) {
    const int64_t count = std::min(columns, keys_ - key);
    for (const qops_tensor& mask : a_.masks) {
      if (mask.data) add_mask(mask, key, count);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t seen = a_.is_causal ? std::min(count, first_ + row + 1 - key) : count;
      std::fill(scores_[row] + std::max<int64_t>(seen, 0), scores_[row] + columns, -INFINITY);
    }
    for (int64_t row = 0; row < rows; ++row) {
      Floats peak = splat(-FLT_MAX);
      for (int64_t i = 0; i < columns; i += kLanes)
        peak = max(load<Floats>(scores_[row] + i), peak);
      block_max_[row] = fold_lanes(peak, [](Floats a, Floats b) { return max(a, b); });
    }
    for (int64_t row = 0; row < rows; row += kLanes) {
      const Floats old = load<Floats>(running_max_ + row), own = load<Floats>(block_max_ + row);
      const Floats higher = max(old, own);
      store(running_max_ + row, higher), store(old_scale_ + row, exp_nonpositive(old - higher));
      store(block_scale_ + row, exp_nonpositive(own - higher));
    }
    for (int64_t row = 0; row < rows; ++row) {
      Floats total{};
      for (int64_t i = 0; i < columns; i += kColumns) {
        const auto weight = [&](int64_t j) {
          return exp_nonpositive(load<Floats>(scores_[row] + i + j) - block_max_[row]) *
                 kFullWeight;
        };
        const Floats low = weight(0), high = weight(kLanes);
        total += low + high;
        store(weights_[0][row] + i / 2, paired(low, high));
        if (parts() == 1) continue;
        const auto rest = [](Floats v) { return (v - to_floats(round_to_ints(v))) * kFullWeight; };
        store(weights_[1][row] + i / 2, paired(rest(low), rest(high)));
      }
      totals_[row] = multiply_add(totals_[row], splat(old_scale_[row]), total * block_scale_[row]);
    }
  }

  // The rounding error of the weights would show beside 16-bit values, and in an int16 or float
  // result. Their remainders are then a second part, with a product of its own.
  int parts() const { return holds_bytes(a_.out) && holds_bytes(a_.slope) ? 1 : 2; }

  // Rounds two vectors to int16, and puts them in the low and the high half of each lane.
  static QOPS_INLINE Sums paired(Floats low, Floats high) {
    return (Sums(round_to_ints(low)) & 0xffff) | Sums(round_to_ints(high)) << 16;
  }

  // Rescales the running sums, and adds each part of this block's weights times each byte of its
  // values.
  void add_values(int64_t key, int64_t columns, int64_t rows) {
    const int bytes = bytes_of(a_.slope), passes = parts() * bytes;
    for (int pass = 0; pass < passes; ++pass) {
      const int part = pass / bytes, byte = pass % bytes;
      for (int64_t row = 0; row < rows; row += kRows) {
        for (int64_t d = 0; d < width_; d += kColumns) {
          const Sums* values = packed_values_[byte] + (key * width_ + d * kKeys) / kColumns;
          float* first = sums_ + row * pitch_ + d;
          multiply(weights_[part][row], kKeys / 2, values, columns / 2,
                   [&, pitch = pitch_](int i, int j, Floats sums) {
                     float* place = first + i * pitch + j;
                     store(place, multiply_add(load<Floats>(place), splat(old_scale_[row + i]),
                                               sums * block_scale_[row + i]));
                   });
        }
      }
      const float next = byte + 1 < bytes ? 256 : 1 / (kFullWeight * float(1 << 8 * byte));
      for (int64_t row = 0; row < rows && pass + 1 < passes; ++row) {
        old_scale_[row] = 1, block_scale_[row] *= next;
      }
    }
  }

  // Divides the sums by the softmax denominators, applies the gains and stores the rows.
  void finish() {
    const int64_t count = a_.out.sizes[3];
    for (int64_t i = 0; i < pitch_; ++i) {
      gains_[i] = i < count ? float(element(a_.gains, head_ * count + i)) : 0;
    }
    Destinations destinations(a_, batch_ * a_.out.sizes[2] + first_);  // The result is dense.
    for (int64_t row = 0; row < count_; ++row) {
      const float total = fold_lanes(totals_[row], [](Floats a, Floats b) { return a + b; });
      const float* sums = sums_ + row * pitch_;
      uint8_t *out = address(a_.out, 0, head_, destinations.next()), short_row[4 * kVectorBytes];
      finish_(count, {count < kVectorBytes ? short_row : out}, [&, share = 1 / total](int64_t i) {
        const Quad v = Quad::at(sums, i), gain = Quad::at(gains_, i);
        return Quad::of([&](int k) { return v[k] * gain[k] * share; });
      });
      if (count < kVectorBytes) std::memcpy(out, short_row, count * element_size(a_.out));
    }
  }

  const Args& a_;
  const int64_t keys_, pairs_, width_, pitch_;
  const float factor_;
  Sums *packed_keys_[2], *packed_values_[2];  // These have an entry for each byte of a code.
  uint32_t* queries_[2];
  float *sums_, *gains_;
  const EpilogueWriter finish_;
  int64_t batch_ = -1, kv_head_ = -1, head_ = 0, first_ = 0, count_ = 0;

  alignas(64) float scores_[kQueries][kKeys];
  uint32_t weights_[2][kQueries][kKeys / 2];  // The rounded weights, then their remainders.
  Floats totals_[kQueries];  // The softmax denominators, not yet summed across lanes.
  float running_max_[kQueries], block_max_[kQueries], old_scale_[kQueries], block_scale_[kQueries];
  Operand operands_[2][kMaxHead + kColumns] = {};
};

}  // namespace

void attention(const Context& context, const Args& a) {
  const auto [batches, heads, length, depth] = a.x.sizes;
  const int64_t pieces = ceil_div(length, kQueries), count = batches * heads * pieces;
  const double work = double(std::min(length, kQueries)) * double(a.factor.sizes[2] * depth);
  // Every thread that works on a head packs its keys and values again. So a task is a whole head,
  // unless there are few heads and each has many queries.
  const int64_t unit = batches * heads >= 4 * int64_t{context.threads} || pieces < 8 ? pieces : 1;
  const auto grain = int64_t(std::ceil(4 * kGrainElements / work / double(unit)));
  parallel_tasks(context, count / unit, grain, [&, heads = heads](Ranges ranges) {
    Attender attender(a);
    for (int64_t task; (task = ranges.next()) >= 0;) {
      for (int64_t i = task * unit; i < (task + 1) * unit; ++i) {
        attender.run(i / pieces / heads, i / pieces % heads, i % pieces * kQueries);
      }
    }
  });
}

}  // namespace qops::QOPS_ISA
