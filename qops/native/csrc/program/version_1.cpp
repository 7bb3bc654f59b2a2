// A blob of version 1 holds one op in a fixed struct. This turns it into the nodes of a program.
#include "blob.h"
#include "error.h"
#include "program.h"

namespace qops {
namespace {

// Describes one tensor of the op. docs/programs.md gives the stored layout of both structs.
struct Record {
  double scale;
  int32_t zero_point, dtype;
  int32_t argument;  // Its position among the call's arguments, or -1.
  uint32_t offset;   // A constant's byte offset in the blob, or 0.
  int32_t sizes[6];  // -1 where dynamic.
  uint8_t rank, dim_order[6], unused;
};

struct Layer {
  Header header;
  uint32_t op, arguments;
  int32_t qmin, qmax;
  uint32_t activation;
  float gain, alpha, beta;
  int32_t factor, groups, stride[2], padding[4], dilation[2];
  uint32_t mode;
  int32_t align_corners, size[2], size_arguments[2];
  double scale_factors[2];
  Record x, weight, weight_scale, weight_zero_point, bias, slope, residual, out;
};
static_assert(sizeof(Layer) == 576);

constexpr const char* kOps[] = {"pixel_shuffle", "pixel_unshuffle", "upsample", "gemm", "conv2d"};

Item integer(int64_t number) { return {Item::kInteger, number}; }
Item real(double number) { return {Item::kReal, 0, number}; }
Item list(std::vector<Item> items) { return {Item::kList, 0, 0, {}, std::move(items)}; }

template <typename T>
Item integers(const T* first, int count) {
  Item result = list({});
  for (int i = 0; i < count; ++i) result.items.push_back(integer(first[i]));
  return result;
}

template <size_t kCount>
Item name(const char* const (&names)[kCount], uint32_t index, const char* what) {
  require(index < kCount, what, " is unknown");
  return {Item::kText, 0, 0, names[index]};
}

Item node(const char* op, std::vector<Item> arguments) {
  arguments.insert(arguments.begin(), {{Item::kText, 0, 0, op}, {Item::kText}});
  return list(std::move(arguments));
}

}  // namespace

std::vector<Item> read_version_1(const uint8_t* bytes, size_t size) {
  Layer l;
  require(size >= sizeof l, "the blob is truncated");
  std::memcpy(&l, bytes, sizeof l);
  const Item op = name(kOps, l.op, "the op");
  require(l.arguments >= 1 && l.arguments <= 24, "the op has too many arguments");

  // Each argument but the result starts as a `number`, and becomes an `input` if a record names it.
  std::vector<Item> nodes(l.arguments - 1, node("number", {})), arguments;
  const auto add = [&](const auto&... items) { (arguments.push_back(items), ...); };
  const Item none;
  const auto argument = [&](int32_t position) {
    require(uint32_t(position) < l.arguments - 1, "an operand names the wrong argument");
    return Item{Item::kValue, position};
  };
  const auto layout = [](const Record& r) {
    require(r.rank <= 6, "an operand has too many dimensions");
    return std::pair{integers(r.sizes, r.rank), integers(r.dim_order, r.rank)};
  };
  const auto tensor = [&](const Record& r) -> Item {
    if (r.argument < 0 && !r.offset) return {};
    const auto [sizes, order] = layout(r);
    if (!r.offset) {
      const Item value = argument(r.argument);
      nodes[r.argument] = node("input", {integer(r.dtype), integer(0), sizes, order});
      return value;
    }
    nodes.push_back(node("constant", {integer(r.dtype), sizes, order, integer(r.offset)}));
    return {Item::kValue, int64_t(nodes.size()) - 1};
  };

  add(tensor(l.x), real(l.x.scale), integer(l.x.zero_point), none, none);
  if (op.text == "gemm" || op.text == "conv2d") {
    add(tensor(l.weight), real(l.weight.scale), integer(l.weight.zero_point),
        tensor(l.weight_scale), tensor(l.weight_zero_point), tensor(l.bias));
  }
  if (op.text == "conv2d") {
    add(integers(l.stride, 2), integers(l.padding, 4), integers(l.dilation, 2), integer(l.groups));
  }
  if (op.text == "upsample") {
    const auto side = [&](int i) {
      return l.size_arguments[i] < 0 ? integer(l.size[i]) : argument(l.size_arguments[i]);
    };
    const Item height = side(0), width = side(1);
    const bool scales = l.scale_factors[0] || l.scale_factors[1];
    add(name(kResizeModeNames, l.mode, "mode"), scales ? none : list({height, width}),
        scales ? list({real(l.scale_factors[0]), real(l.scale_factors[1])}) : none,
        integer(l.align_corners));
  } else if (op.text != "gemm") {
    add(integer(l.factor));
  }
  if (op.text != "pixel_shuffle" && op.text != "pixel_unshuffle") {
    add(name(kActivationNames, l.activation, "activation"), real(l.gain), real(l.alpha),
        real(l.beta), tensor(l.slope), tensor(l.residual), real(l.residual.scale),
        integer(l.residual.zero_point), none, none);
  }
  add(integer(l.out.dtype), integer(l.qmin), integer(l.qmax), real(l.out.scale),
      integer(l.out.zero_point), none, none, none);
  nodes.push_back(node(kOps[l.op], arguments));
  const auto [sizes, order] = layout(l.out);
  nodes.push_back(node("output", {{Item::kValue, int64_t(nodes.size()) - 1}, order, sizes}));
  return nodes;
}

}  // namespace qops
