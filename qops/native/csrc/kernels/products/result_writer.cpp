#include "result_writer.h"

#include <new>

#include "scratch.h"

namespace qops::QOPS_ISA::products {
namespace {

constexpr int64_t kLongestTable = std::max(kWidestSlab, 2 * kPanel) + kPanel;

// Whether an operand is the same for every pixel, so that a table can hold it.
bool is_by_channel(const qops_tensor& t) {
  const auto varies = [&](int dim) { return t.sizes[dim] > 1 && t.strides[dim]; };
  return is_float(t) && !varies(0) && !varies(2) && !varies(3);
}

// Replaces `low` with 256 × `high` + `low`, as floats. Any total that fits int32 is rounded once,
// as converting it directly would, so a result does not depend on whether its codes were split.
void join_bytes(uint32_t* low, const uint32_t* high, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints sums = load<Ints>(low + i), upper = Ints(load<Sums>(high + i) + Sums(sums >> 8));
    store(low + i, to_floats(upper) * 256.0f + to_floats(sums & 0xff));
  }
}

}  // namespace

ResultWriter::ResultWriter(const Product& product, const Panels& panels)
    : product_(product), panels_(panels), write_codes_(product), rows_join_(product.shuffle == 1) {
  list_steps();
  const int64_t slabs = panels.slabs();
  slabs_ = scratch<Slab>(slabs);
  for (int64_t i = 0; i < slabs; ++i) slabs_[i].tables = nullptr;
  unused_tables_ = scratch<float>(slabs * (kTables + product.tail_length) * kLongestTable);
  unused_placements_ = scratch<Placement>(slabs * image_count_);
  unused_runs_ =
      scratch<Placement::Run>(slabs * image_count_ * Placement::most_runs(product, panels.slab(0)));
}

const RowPlace* ResultWriter::add_image(const qops_tensor& t, bool is_written) {
  rows_join_ &= t.sizes[2] == 1 || t.strides[2] == t.strides[3] * t.sizes[3];
  images_[image_count_] = {&t, is_written, scratch<uint8_t>(sizeof(Block)), {}};
  return &images_[image_count_++].rows;
}

void ResultWriter::add_step(const Instruction& each, const RowPlace* place, int64_t table) {
  const qops_tensor& t = each.tensor;
  new (steps_ + step_count_++) RowStep{each.kind,       t.data ? t.dtype : QOPS_FLOAT32,
                                       place,           table,
                                       each.activation, each.alpha,
                                       each.beta,       Dequantizer(t),
                                       Quantizer(t)};
}

// Translates the residual, the activation, the tail and the final store into steps for `run_rows`.
void ResultWriter::list_steps() {
  const qops_epilogue& epilogue = product_.epilogue;
  steps_ = scratch<RowStep>(product_.tail_length + 3);
  if (epilogue.residual.data) {
    residual_rows_ = add_image(epilogue.residual, false);
    add_step({Instruction::kAdd, epilogue.residual}, residual_rows_, kResidualScales);
  }
  if (epilogue.activation != QOPS_NONE) {
    add_step(
        {Instruction::kActivate, {}, -1, 1, epilogue.activation, epilogue.alpha, epilogue.beta},
        nullptr, kSlopes);
  }
  for (int64_t i = 0; i < product_.tail_length; ++i) {
    const Instruction& each = product_.tail[i];
    const bool stores = each.kind == Instruction::kStore;
    const RowPlace* place = nullptr;
    if (each.slot >= 0) {
      if (stores) slots_[each.slot] = {scratch<uint8_t>(kPanel * sizeof(float)), 0};
      place = &slots_[each.slot];
    } else if (each.tensor.data && (stores || !is_by_channel(each.tensor))) {
      place = add_image(each.tensor, stores);
    }
    add_step(each, place, kTables + i);
  }
  add_step({Instruction::kStore, product_.out}, out_rows_ = add_image(product_.out, true), 0);
}

const ResultWriter::Slab& ResultWriter::slab_at(int64_t index) {
  Slab& slab = slabs_[index];
  if (slab.tables) return slab;
  const Panel panel = panels_.slab(index);
  const int64_t period = round_up(kPanel, panel.pitch);
  const int64_t length = period == kPanel ? kPanel : round_up(period, kLanes) + kPanel;
  slab = {panel, unused_tables_, length, period, unused_placements_, false};
  unused_tables_ += (kTables + product_.tail_length) * length;
  for (const Image* image = images_; image < images_ + image_count_; ++image) {
    new (unused_placements_++) Placement(product_, panels_, *image->tensor, panel, unused_runs_);
    unused_runs_ += Placement::most_runs(product_, panel);
    // Zero the buffer, since stale denormals in its padding lanes would slow the arithmetic.
    if (panel.width < panel.pitch && !image->is_written && is_float(*image->tensor))
      std::memset(image->buffer, 0, sizeof(Block));
  }
  fill_tables(slab);
  slab.writes_codes = write_codes_.take(slab.tables, length);
  return slab;
}

void ResultWriter::fill_tables(const Slab& slab) const {
  const qops_epilogue& epilogue = product_.epilogue;
  const Panel panel = slab.panel;
  // Fills a table with `vector` times `factor`. Each element of `vector` serves `shared`
  // consecutive channels, which is more than one if it is indexed by channel after a shuffle.
  const auto fill = [&](int64_t table, const qops_vector& vector, float factor,
                        int64_t shared = 1) {
    float* const entries = slab.tables + table * slab.length;
    if (!vector.data) return void(std::fill_n(entries, slab.length, float(vector.value) * factor));
    if (panels_.phases() == 1 && shared == 1) {
      read_elements(vector, panel.first, panel.width, entries);
    } else {
      for (int i = 0; i < panel.width; ++i) {
        entries[i] = float(element(vector, panels_.channel(panel.first + i) / shared));
      }
    }
    for (int i = 0; i < panel.width; ++i) entries[i] *= factor;
    std::fill(entries + panel.width, entries + panel.pitch, 0.0f);
    for (int64_t i = panel.pitch; i < slab.length; ++i) entries[i] = entries[i - panel.pitch];
  };
  const auto number = [](double value) { return qops_vector{nullptr, 0, value}; };
  fill(kScales, product_.weight.scale, float(element(product_.x.scale)) * epilogue.gain);
  fill(kBiases, product_.bias, epilogue.gain);
  const float slope = epilogue.activation == QOPS_LEAKY_RELU ? epilogue.alpha : 1;
  fill(kSlopes, epilogue.has_slope ? epilogue.slope : number(slope), 1);
  const qops_vector& scale = epilogue.residual.scale;
  fill(kResidualScales, scale, scale.data ? float(scale.value) : 1);
  for (int64_t i = 0; i < product_.tail_length; ++i) {
    const qops_tensor& t = product_.tail[i].tensor;
    if (t.data && is_by_channel(t) && product_.tail[i].kind != Instruction::kStore) {
      fill(kTables + i, {t.data, t.strides[1], 0, t.dtype}, 1, product_.shuffle * product_.shuffle);
    } else {
      fill(kTables + i, t.data ? t.scale : number(product_.tail[i].number), 1);
    }
  }
}

void ResultWriter::finish(const Slab& slab, const SumRows& rows) const {
  if (slab.writes_codes) return write_codes_(rows, *out_rows_, *residual_rows_);
  run_rows(rows, steps_, step_count_);
}

void ResultWriter::operator()(int64_t index, uint32_t* sums, Pixel start, int64_t count,
                              const uint32_t* high) {
  const Slab& slab = slab_at(index);
  const int64_t all = count * slab.panel.pitch, whole = all / kPanel, rest = all % kPanel;
  if (high) join_bytes(sums, high, round_up(all, kPanel));
  const auto each_image = [&](const auto& visit) {
    for (int i = 0; i < image_count_; ++i) visit(images_[i], slab.placements[i]);
  };
  each_image([&](Image& image, const Placement& placement) {
    if (placement.is_direct()) {
      image.rows = {placement.first(start), placement.row_stride()};
    } else {
      image.rows = {image.buffer, kPanel * element_size(*image.tensor)};
      if (!image.is_written) placement.gather(start, count, image.buffer);
    }
  });
  SumRows rows{sums, high != nullptr, whole, slab.tables, slab.length, slab.period, 0};
  finish(slab, rows);

  // A last, partial row would reach past a tensor's pixels, so it always goes through the buffers.
  const auto rest_of = [&](const Placement& placement) {
    return placement.first(start) + whole * placement.row_stride();
  };
  if (rest) {
    each_image([&](Image& image, const Placement& placement) {
      image.rows.data = image.buffer + (placement.is_direct() ? 0 : whole * image.rows.stride);
      if (placement.is_direct() && !image.is_written)
        std::memcpy(image.buffer, rest_of(placement), rest * element_size(*image.tensor));
    });
    rows.sums += whole * kPanel, rows.count = 1;
    rows.offset = uint32_t(whole * kPanel) % uint32_t(slab.period);
    finish(slab, rows);
  }
  each_image([&](Image& image, const Placement& placement) {
    if (!image.is_written) return;
    if (!placement.is_direct()) return placement.scatter(start, count, image.buffer);
    if (rest) std::memcpy(rest_of(placement), image.buffer, rest * element_size(*image.tensor));
  });
}

void ResultWriter::prefetch(int64_t index, Pixel start, int64_t count) {
  const Slab& slab = slab_at(index);
  for (int i = 0; i < image_count_; ++i) slab.placements[i].prefetch(start, count);
}

void ResultWriter::look_ahead(Pixel start, int64_t height, int64_t width,
                              Lookahead& lookahead) const {
  const int64_t r = product_.shuffle;
  for (int i = 0; i < image_count_; ++i) {
    lookahead.add(*images_[i].tensor, start.image, start.y * r, (start.y + height) * r, start.x * r,
                  (start.x + width) * r);
  }
}

}  // namespace qops::QOPS_ISA::products
