#include "placement.h"

#include "strided_copy.h"

namespace qops::QOPS_ISA::products {
namespace {

// The run that starts at `slot`. The caller cuts it off at the end of the slab.
Placement::Run run_at(const Product& product, const Panels& panels, const qops_tensor& t,
                      int64_t slot) {
  const int64_t r = product.shuffle, channels = product.out.sizes[1];
  if (r == 1) return {slot * t.strides[1] * element_size(t), t.strides[1] == 1 ? channels : 1};
  const int64_t channel = panels.channel(slot);
  const int64_t c = channel / (r * r), i = channel / r % r, j = channel % r;
  int64_t length = 1;
  if (panels.phases() == 1) {
    if (t.strides[3] == 1) length = r - j;
  } else if (t.strides[1] == 1) {
    length = (t.strides[3] == channels ? r - j : 1) * channels - c;
  }
  return {(c * t.strides[1] + i * t.strides[2] + j * t.strides[3]) * element_size(t), length};
}

}  // namespace

Placement::Placement(const Product& product, const Panels& panels, const qops_tensor& t, Panel slab,
                     Run* runs)
    : t_(t),
      slab_(slab),
      shuffle_(product.shuffle),
      pixel_stride_(t.strides[3] * product.shuffle * element_size(t)),
      runs_(runs) {
  for (int64_t lane = 0; lane < most_runs(product, slab); lane += runs++->length) {
    *runs = run_at(product, panels, t, slab.first + lane);
    runs->length = std::min(runs->length, slab.width - lane);
  }
  if (runs_->length < slab.pitch) return;
  if (slab.pitch == kPanel) {
    row_stride_ = pixel_stride_;
  } else if (pixel_stride_ == slab.pitch * element_size(t)) {
    row_stride_ = kPanel * element_size(t);
  }
}

template <bool kScatter>
void Placement::move(Pixel start, int64_t count, uint8_t* buffer) const {
  const int64_t size = element_size(t_);
  const Run* run = runs_;
  const int64_t runs = shuffle_ == 1 && run->length == 1 ? slab_.width : 1;
  uint8_t* const pixel = pixel_address(start);
  for (int64_t lane = 0; lane < slab_.width; lane += runs * run++->length) {
    const Strided tensor{pixel + run->offset, pixel_stride_, t_.strides[1] * size};
    const Strided lanes{buffer + lane * size, slab_.pitch * size, size};
    strided_copy(kScatter ? tensor : lanes, kScatter ? lanes : tensor, count, runs,
                 run->length * size);
  }
}

void Placement::gather(Pixel start, int64_t count, uint8_t* buffer) const {
  move<false>(start, count, buffer);
}

void Placement::scatter(Pixel start, int64_t count, uint8_t* buffer) const {
  move<true>(start, count, buffer);
}

void Placement::prefetch(Pixel start, int64_t count) const {
  if (runs_->length < slab_.width) return;
  const uint8_t* const bytes = first(start);
  const bool is_dense = pixel_stride_ == slab_.width * element_size(t_);
  const int64_t step = is_dense ? kLineBytes : std::max(pixel_stride_, kLineBytes);
  for (int64_t at = 0; at < count * pixel_stride_; at += step) __builtin_prefetch(bytes + at);
}

}  // namespace qops::QOPS_ISA::products
