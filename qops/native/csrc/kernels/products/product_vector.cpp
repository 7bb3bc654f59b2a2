// Matrix-vector products. Packing would not pay for so few uses of each code, so the matrix is read
// in place. The matrix is x when the result has one column, and the weight when it has few rows.
#include "parallel.h"
#include "result_writer.h"
#include "scratch.h"

namespace qops::QOPS_ISA::products {
namespace {

// A matrix whose rows are contiguous. XOR with `flip` makes its codes unsigned.
struct Rows {
  const uint8_t* data;
  int64_t rows, stride;
  uint8_t flip;
};

// How the matrix's rows lie in a SIMD vector. Short rows with no gaps between them share one, and
// each gets a power of two of lanes, at least two. Rows move only by whole lanes, so a row that
// starts inside a lane keeps that byte offset, and `WideVector` is shifted to match.
struct Layout {
  int64_t depth;
  int rows = 1;  // The rows in one vector.
  int row_lanes = kLanes;
  bool spreads = false;
  Sums sources{};  // The permutation that moves consecutive rows to their own lanes.
  Sums repeats{};  // The permutation that copies the first row's lanes to the other rows.
  Sums offsets{};  // For each lane, the byte at which its row starts within a lane.

  Layout(int64_t depth, int64_t stride) : depth(depth) {
    const int64_t reach = depth + (depth % 2 ? 3 : depth % 4);
    while (stride == depth && row_lanes > 2 && reach <= 2 * row_lanes) {
      row_lanes /= 2, rows *= 2;
    }
    spreads = rows > 1 && depth != 4 * row_lanes;
    for (int lane = 0; lane < kLanes; ++lane) {
      repeats[lane] = lane & (row_lanes - 1);
      offsets[lane] = uint32_t(lane / row_lanes * depth % 4);
      sources[lane] = uint32_t(lane / row_lanes * depth / 4 + repeats[lane]);
    }
  }
};

// The vector of a matrix-vector product, as 16-bit numbers with the zero point subtracted. Even and
// odd elements are stored apart, since a mask and a shift widen the matrix's bytes more quickly
// than a conversion does.
class WideVector {
 public:
  static int64_t room(int64_t depth) { return 2 * ceil_div(depth, kVectorBytes); }

  WideVector() = default;

  WideVector(const Layout& layout, const qops_tensor& t, const uint8_t* codes, int32_t zero,
             Sums* storage)
      : layout_(&layout), words_(storage) {
    const int64_t stride = t.strides[1];
    const Sums offsets = layout.offsets, shifts = offsets << 3;
    const Words positions = Words(layout.repeats * 0x40004 + 0x20000) - Words(offsets * 0x10001);
    Sums total{};
    for (int64_t k = 0; k < layout.depth; k += kVectorBytes) {
      const uint16_t count = uint16_t(std::min<int64_t>(kVectorBytes, layout.depth - k));
      Bytes bytes{};
      if (stride == 1) {
        bytes = load_first(codes + k, count);
      } else {
        for (int i = 0; i < count; ++i) bytes[i] = codes[(k + i) * stride];
      }
      const Sums lanes = Sums(bytes ^ sign_flip(t));
      const Sums carried = permute_lanes(lanes, layout.repeats - 1) >> 8 >> (24 - shifts);
      const Words pairs = Words(permute_lanes(lanes, layout.repeats) << shifts | carried);
      const Words even = ((pairs & 0xff) - uint16_t(zero)) & (positions < count);
      const Words odd = ((pairs >> 8) - uint16_t(zero)) & (positions + 1 < count);
      *storage++ = Sums(even), *storage++ = Sums(odd);
      total += dot_halves(Sums(even + odd), Sums{} + 0x10001);
    }
    for (int lanes = layout.row_lanes; lanes > 1; lanes /= 2) total = add_neighbours(total, total);
    total_ = total[0];
  }

  // The vector 256 × `high` + `low`, whose elements must fit 16 bits.
  WideVector(const WideVector& low, const WideVector& high, Sums* storage)
      : layout_(low.layout_), words_(storage), total_(256 * high.total_ + low.total_) {
    for (int64_t i = 0; i < room(layout_->depth); ++i) {
      storage[i] = Sums((Words(high.words_[i]) << 8) + Words(low.words_[i]));
    }
  }

  // The sum of the elements, with which the caller corrects for the matrix's zero point.
  uint32_t total() const { return total_; }

  // Writes the dot product with each row to `block`. The matrix's zero point is not subtracted.
  void multiply(Rows matrix, Block& block) const {
    if (layout_->depth > kVectorBytes) {
      for (int64_t row = 0; row < matrix.rows; row += 4) {
        block.vectors[row / 4] = multiply_four_rows(matrix, row);
      }
      return add_runs(block.vectors, matrix.rows, kLanes / 4);
    }
    layout_->spreads ? multiply_short_rows<true>(matrix, block.vectors)
                     : multiply_short_rows<false>(matrix, block.vectors);
    add_runs(block.vectors, matrix.rows, layout_->row_lanes / 2);
  }

 private:
  static QOPS_INLINE Sums products(Bytes codes, Sums even, Sums odd) {
    return dot_halves(Sums(Words(codes) & 0xff), even) + dot_halves(Sums(Words(codes) >> 8), odd);
  }

  template <bool kSpreads>
  void multiply_short_rows(Rows matrix, Sums* target) const {
    const Sums even = words_[0], odd = words_[1], sources = layout_->sources;
    const int64_t rows = layout_->rows, depth = layout_->depth, stride = matrix.stride * rows;
    const auto sums_of = [&](Bytes codes) __attribute__((always_inline)) {
      if (kSpreads) codes = Bytes(permute_lanes(Sums(codes), sources));
      return products(codes ^ matrix.flip, even, odd);
    };
    // If the rows have no gaps, whole-vector loads stay inside the matrix up to offset `inside`.
    // The remaining rows take loads of their exact length.
    const int64_t inside = matrix.stride == depth ? matrix.rows * depth - kVectorBytes : -1;
    int64_t row = 0, at = 0;
    for (; at + stride <= inside; row += 2 * rows, at += 2 * stride) {
      __builtin_prefetch(matrix.data + at + kPrefetchBytes);
      __builtin_prefetch(matrix.data + at + kPrefetchBytes + kVectorBytes);
      *target++ = add_neighbours(sums_of(load<Bytes>(matrix.data + at)),
                                 sums_of(load<Bytes>(matrix.data + at + stride)));
    }
    const auto exactly = [&](int64_t first) __attribute__((always_inline)) {
      const int64_t count = std::min(rows, matrix.rows - first);
      return count > 0 ? sums_of(load_first(matrix.data + first * matrix.stride, count * depth))
                       : Sums{};
    };
    for (; row < matrix.rows; row += 2 * rows)
      *target++ = add_neighbours(exactly(row), exactly(row + rows));
  }

  QOPS_INLINE Sums multiply_four_rows(Rows matrix, int64_t first) const {
    const int64_t depth = layout_->depth, ahead = std::max(4 * matrix.stride, kPrefetchBytes);
    const uint8_t* rows[4];
    Sums sums[4] = {};
    for (int i = 0; i < 4; ++i)
      rows[i] = matrix.data + std::min(first + i, matrix.rows - 1) * matrix.stride;
    const Sums* words = words_;
    int64_t k = 0;
    for (; k + kVectorBytes <= depth; k += kVectorBytes, words += 2) {
      for (int i = 0; i < 4; ++i) {
        __builtin_prefetch(rows[i] + k + ahead);
        sums[i] += products(load<Bytes>(rows[i] + k) ^ matrix.flip, words[0], words[1]);
      }
    }
    for (int i = 0; i < 4 && k < depth; ++i) {
      sums[i] += products(load_first(rows[i] + k, depth - k) ^ matrix.flip, words[0], words[1]);
    }
    return add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
  }

  const Layout* layout_;
  const Sums* words_;
  uint32_t total_;
};

// Whether a row of 16-bit codes needs only one product: its distances from the zero point fit 16
// bits, and their sum fits 32 even if each is multiplied by 255.
bool takes_one_product(const qops_tensor& x, const uint8_t* codes, int64_t depth) {
  const int64_t zero = zero_point(x), stride = 2 * x.strides[1];
  int64_t largest = 0, total = 0;
  for (int64_t k = 0; k < depth; ++k) {
    const int64_t distance = std::abs(load<int16_t>(codes + k * stride) - zero);
    largest = std::max(largest, distance), total += distance;
  }
  return largest <= INT16_MAX && total <= INT32_MAX / 255;
}

}  // namespace

void multiply_one_column(const Context& context, const Product& product) {
  const qops_tensor &x = product.x, &weight = product.weight;
  const Panels panels(product, 1);
  const int64_t depth = product.depth(), height = product.width();
  const Layout layout(depth, x.strides[3]);
  const int64_t chunk = kBlockSums / kLanes * 2 * layout.rows, chunks = ceil_div(height, chunk);
  const int32_t x_zero = unsigned_zero(x), weight_zero = unsigned_zero(weight);

  const int64_t grain = ceil_div(kThreadWork / 2, std::min(chunk, height) * depth + 1024);
  parallel_for(context, product.images() * chunks, grain, [&](int64_t begin, int64_t end) {
    ResultWriter write(product, panels);
    Sums* storage = scratch<Sums>(WideVector::room(depth));
    Block block;
    int64_t image = begin / chunks, row = begin % chunks * chunk;
    for (int64_t task = begin; task < end; ++image, row = 0) {
      const WideVector column(layout, weight, product.filter(image, 0), weight_zero, storage);
      for (; row < height && task < end; row += chunk, ++task) {
        const int64_t count = std::min(chunk, height - row);
        column.multiply({address(x, image, 0, 0, row), count, x.strides[3], sign_flip(x)}, block);
        for (int64_t v = 0; v * kLanes < count; ++v) block.vectors[v] -= x_zero * column.total();
        write(0, block.sums(), {image, 0, row}, count);
      }
    }
  });
}

void multiply_few_rows(const Context& context, const Product& product) {
  const qops_tensor &x = product.x, &weight = product.weight;
  const Panels panels(product, 1);
  const int64_t depth = product.depth(), height = product.width(), room = WideVector::room(depth);
  const Layout layout(depth, weight.strides[0]);

  const int64_t tasks = product.images() * panels.count();
  const int64_t grain = ceil_div(kThreadWork / 2, height * panels[0].width * depth + 1024);
  parallel_for(context, tasks, grain, [&](int64_t begin, int64_t end) {
    ResultWriter write(product, panels);
    const int bytes = product.bytes();
    Sums* storage = scratch<Sums>(height * (2 * bytes - 1) * room);
    WideVector rows[2 * kFewRows], whole_rows[kFewRows];
    bool is_whole[kFewRows] = {};
    Block partial, blocks[2];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / panels.count(), index = task % panels.count();
      for (int64_t i = 0; i < height * bytes && (task == begin || index == 0); ++i) {
        qops_tensor byte = product.byte(int(i % bytes));
        byte.strides[1] *= bytes;
        const uint8_t* codes = address(x, image, 0, 0, i / bytes) + i % bytes;
        rows[i] = {layout, byte, codes, unsigned_zero(byte), storage + i * room};
        if (i % bytes && (is_whole[i / 2] = takes_one_product(x, codes - 1, depth))) {
          whole_rows[i / 2] = {rows[i - 1], rows[i], storage + (2 * height + i / 2) * room};
        }
      }
      const Panel panel = panels[index];
      const Rows matrix{product.filter(image, panel.first), panel.width, weight.strides[0],
                        sign_flip(weight)};
      float zeros[kPanel] = {};
      read_elements(weight.zero_point, panel.first, panel.width, zeros);
      const auto is_a_code = [&](float zero) { return std::abs(zero + matrix.flip - 127.5f) < 128; };
      const bool has_usual_zeros = bytes > 1 && std::all_of(zeros, zeros + panel.width, is_a_code);
      for (int64_t m = 0; m < height; ++m) {
        const bool is_once = is_whole[m] && has_usual_zeros;
        if (is_once) std::fill_n(blocks[1].sums() + m * panel.pitch, panel.pitch, 0);
        for (int byte = 0; byte < (is_once ? 1 : bytes); ++byte) {
          const WideVector& row = is_once ? whole_rows[m] : rows[m * bytes + byte];
          row.multiply(matrix, partial);
          for (int v = 0; v < panel.vectors(); ++v) {
            const Floats zero = clamp(load<Floats>(zeros + v * kLanes), -65536, 65536);
            const Sums share = Sums(round_to_ints(zero) + matrix.flip) * row.total();
            store(blocks[byte].sums() + m * panel.pitch + v * kLanes, partial.vectors[v] - share);
          }
        }
      }
      write(index, blocks[0].sums(), {image, 0, 0}, height, bytes > 1 ? blocks[1].sums() : nullptr);
    }
  });
}

}  // namespace qops::QOPS_ISA::products
