// Lowers cat. Each part is requantized, and resized if asked, into its slice of the result. A part
// that needs neither is written there directly by its producer, where possible.
#include "resize.h"

namespace qops::ops {
namespace {

struct Part {
  Operand x;
  std::optional<Resize> resize;
  Sizes shape;
  int64_t start = 0;
};

// Whether the parts from `first` on cover `whole` in order, as the chunks of a split do, and need
// no requantizing or resizing. The producer of `whole` can then write straight into the result.
bool make_up(const std::vector<Part>& parts, size_t first, const View& whole, int dim,
             const Operand& out) {
  if (whole.rank() != out.rank()) return false;
  int64_t covered = 0;
  for (size_t i = first; i < parts.size() && covered < whole.size(dim); ++i) {
    const int64_t length = parts[i].shape[dim];
    if (length > whole.size(dim) - covered || parts[i].resize || !keeps_codes(parts[i].x, out) ||
        !parts[i].x.is(whole.sliced(dim, covered, length))) {
      return false;
    }
    covered += length;
  }
  return covered && covered == whole.size(dim);
}

}  // namespace

void cat(Builder& b, const Node& node) {
  const Item &values = node["parts"], &scales = node["scales"], &zero_points = node["zero_points"];
  const Item &modes = node["modes"], &factors = node["scale_factors"];
  const int rank = b[values[0]].rank();
  expect(node["dim"].integer >= -rank && node["dim"].integer < rank, "dim is out of range");
  const int dim = int(node["dim"].integer + rank) % rank;

  std::vector<Part> parts;
  Sizes shape;
  bool channels_last = true;
  for (size_t i = 0; i < values.items.size(); ++i) {
    Part& part = parts.emplace_back(Part{plain(b[values[i]]), {}, b[values[i]].sizes});
    part.x.scale.value = scales[i].real, part.x.zero_point.value = double(zero_points[i].integer);
    if (modes[i].text != "none") {
      part.resize.emplace(Resize{values[i], modes[i], node["align_corners"][i],
                                 &node["sizes"][2 * i],
                                 factors[2 * i].real ? &factors[2 * i] : nullptr});
      count_of(part.shape = part.resize->shape(b));
    }
    expect(part.x.rank() == rank, "parts must have the same number of dimensions");
    part.start = i ? shape[dim] : 0;
    if (!i) shape = part.shape;
    shape[dim] = part.shape[dim];
    expect(shape == part.shape, "parts must have the same sizes but for dim");
    shape[dim] += part.start;
    count_of(shape);
    channels_last &= b.eager(values[i]).looks_channels_last();
  }

  const Operand out = b.out(shape, b.order(rank, channels_last));
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const View* whole = b.movable_whole(part.x);
    Sizes starts(rank);
    starts[dim] = part.start;
    if (whole && make_up(parts, i, *whole, dim, out)) b.move_into_result(part.x, starts);
    const Operand place = out.with(out.sliced(dim, part.start, part.shape[dim]));
    if (part.resize) {
      part.resize->add(b, part.x, place);
    } else if (!part.x.is(place)) {
      add_pointwise(b, place, part.x);
    }
  }
}

}  // namespace qops::ops
