// The argument checks that need no shapes, and so run when a program is created. Most are chosen by
// an argument's name, and apply to every op that has an argument of that name.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "error.h"
#include "program.h"

namespace qops {
namespace {

bool within(int64_t number, int64_t low, int64_t high) { return low <= number && number <= high; }
bool is_real(qops_dtype dtype) { return dtype == QOPS_FLOAT32 || dtype == QOPS_FLOAT64; }
bool is_normal(double number) { return FLT_MIN <= number && number <= FLT_MAX; }

bool is_code(const Item& item, qops_dtype dtype) {
  if (dtype == QOPS_INT16) return within(item.integer, INT16_MIN, INT16_MAX);
  return dtype == QOPS_INT8 ? within(item.integer, -128, 127) : within(item.integer, 0, 255);
}

struct Checker {
  qops_dtype dtype_of(const Item& tensor) const { return program.dtypes[tensor.integer]; }

  void floats(const Item* tensor, std::string_view name) const {
    require(!tensor || !*tensor || dtype_of(*tensor) == QOPS_FLOAT32, name, " must be float32");
  }

  // Checks a scale and a zero point, given as numbers or as the tensors `scales` and `zeros`.
  void affine(std::string_view name, qops_dtype dtype, const Item& scale, const Item& zero,
              const Item& scales = {}, const Item& zeros = {}) const {
    if (dtype == QOPS_FLOAT32) {
      return require(scale.real == 1 && !zero.integer && !scales && !zeros, name,
                     " is float32, so it takes no scale or zero point");
    }
    require(holds_codes(dtype), name, " must be int8, uint8, int16 or float32");
    require(scales ? is_real(dtype_of(scales)) : is_normal(scale.real), name, " has a bad scale");
    require(zeros ? !is_real(dtype_of(zeros)) : is_code(zero, dtype), name,
            " has a bad zero point");
  }

  void operand(std::string_view name, bool may_be_float) const {
    const Item* at = node.find(name);
    if (!at || at->tag != Item::kValue || !node.find(std::string(name) + "_scale")) return;
    require(name != "weight" || holds_bytes(dtype_of(*at)), name, " must be int8 or uint8");
    require(may_be_float || holds_codes(dtype_of(*at)), name, " must be int8, uint8 or int16");
    affine(name, dtype_of(*at), at[1], at[2], at[3], at[4]);
  }

  // `at` points to three consecutive arguments: a dtype, qmin and qmax.
  void range(std::string_view name, const Item* at) const {
    const auto dtype = qops_dtype(at->integer);
    require(is_code(at[1], dtype) && is_code(at[2], dtype) && at[1].integer <= at[2].integer, name,
            "'s qmin..qmax does not fit its dtype");
  }

  void integers(std::string_view name, size_t count, int64_t least) const {
    const Item* item = node.find(name);
    if (!item || item->tag == Item::kValue || !*item) return;
    const std::vector<Item> each = item->tag == Item::kList ? item->items : std::vector{*item};
    require(each.size() == count, name, " must be ", std::to_string(count), " integers");
    for (const Item& number : each) {
      require(within(number.integer, least, kMaxWindow), name, " is out of range");
    }
  }

  void epilogue(const Item* at) const {
    const size_t activation = index_in(kActivationNames, *at);
    require(activation < std::size(kActivationNames), "activation is unknown");
    require(std::isfinite(at[1].real), "gain must be finite");
    require(activation != QOPS_HARDTANH || at[2].real <= at[3].real,
            "hardtanh needs alpha <= beta");
    require(kIsScalable[activation] || bool(at[4]) == (activation == QOPS_PRELU), kSlopeRule);
  }

  void resize(const Item& mode, const Item& align_corners, const Item* factors) const {
    require(index_in(kResizeModeNames, mode) < std::size(kResizeModeNames), "mode is unknown");
    require(!align_corners.integer || index_in(kResizeModeNames, mode) >= QOPS_BILINEAR,
            "align_corners does not apply to this mode");
    for (int i = 0; factors && i < 2; ++i) {
      require(factors[i].real > 0 && std::isfinite(factors[i].real),
              "scale_factors must be positive");
    }
  }

  void upsample() const {
    const Item &size = node["size"], &factors = node["scale_factors"];
    require(bool(size) != bool(factors) && size.items.size() + factors.items.size() == 2,
            "exactly one of size and scale_factors must be given, as a height and a width");
    resize(node["mode"], node["align_corners"], factors ? &factors[0] : nullptr);
  }

  void cat() const {
    const size_t count = node["parts"].items.size();
    require(count > 0, "parts must not be empty");
    for (const std::string_view name :
         {"scales", "zero_points", "modes", "align_corners", "sizes", "scale_factors"}) {
      const size_t each = name == "sizes" || name == "scale_factors" ? 2 : 1;
      require(node[name].items.size() == each * count, name, " does not fit the number of parts");
    }
    for (size_t i = 0; i < count; ++i) {
      affine("parts", dtype_of(node["parts"][i]), node["scales"][i], node["zero_points"][i]);
      const Item* factors = &node["scale_factors"][2 * i];
      if (node["modes"][i].text == "none") continue;
      resize(node["modes"][i], node["align_corners"][i], factors->real ? factors : nullptr);
    }
  }

  void lstm() const {
    for (const char* name : {"x", "h", "c"}) floats(node.find(name), name);
    for (const Item& bias : node["biases"].items) floats(&bias, "biases");
    const Item &weights = node["weights"], &scales = node["scales"], &zeros = node["zero_points"];
    require(
        weights.items.size() == scales.items.size() && weights.items.size() == zeros.items.size(),
        "scales and zero_points must have as many items as weights");
    for (size_t i = 0; i < weights.items.size(); ++i) {
      require(dtype_of(weights[i]) == QOPS_INT8, "weights must be int8");
      affine("weights", QOPS_INT8, {}, {}, scales[i], zeros[i]);
    }
  }

  void permutation(std::string_view name) const {
    const Item *order = node.find(name), *sizes = node.find("sizes");
    if (!order || !*order) return;
    std::vector<bool> seen(order->items.size());
    for (const Item& dim : order->items) {
      require(uint64_t(dim.integer) < seen.size() && !seen[dim.integer], name,
              " is no permutation");
      seen[dim.integer] = true;
    }
    require(!sizes || !*sizes || sizes->items.size() == seen.size(), name, " does not fit sizes");
  }

  void constant() const {
    const int64_t offset = node["offset"].integer;
    double bytes = double(element_size(qops_dtype(node["dtype"].integer)));
    for (const Item& size : node["sizes"].items) {
      require(size.integer >= 0, "a constant has a dynamic size");
      bytes *= double(size.integer);
    }
    require(offset >= 0 && offset % 16 == 0 && double(offset) + bytes <= double(program.data_size),
            "a constant lies outside the blob's data");
  }

  const Program& program;
  const Node& node;
};

}  // namespace

void check_arguments(const Program& program, const Node& node) {
  const Checker check{program, node};
  const auto lower = node.op->lower;
  const bool reads_codes = std::count(std::begin(kOpsWithoutFloatInputs),
                                      std::end(kOpsWithoutFloatInputs), node.op->name);
  for (const Schema::Field& field : node.op->fields) {
    check.operand(field.name, !reads_codes || field.name == "residual");
  }
  for (const char* name : {"bias", "slope"}) check.floats(node.find(name), name);
  for (const char* name : {"factor", "groups", "shuffle", "step"}) check.integers(name, 1, 1);
  for (const char* name : {"kernel_size", "stride", "dilation"}) check.integers(name, 2, 1);
  for (const char* name : {"dim_order", "dims"}) check.permutation(name);
  check.integers("padding", lower == ops::conv2d ? 4 : 2, 0);
  if (const Item* at = node.find("activation")) check.epilogue(at);
  if (const Item* at = node.find("out_dtype")) {
    check.affine("out", qops_dtype(at->integer), at[3], at[4], at[5], at[6]);
    if (at->integer != QOPS_FLOAT32) check.range("out", at);
  }
  if (const Item* at = node.find("x_dtype")) {
    check.floats(node.find("x"), "x");
    require(holds_bytes(qops_dtype(at->integer)), "dtype must be int8 or uint8");
    check.range("x", at);
    require(at[1].integer < at[2].integer, "qmin must be below qmax");
    require(is_normal(node["eps"].real), "eps must be a positive, normal float32");
    require(!node["per_row"].integer || !node["symmetric"].integer,
            "symmetric does not go with per_row");
  }
  if (const Item* at = node.find("reduction")) {
    require(index_in(kReductionNames, *at) < std::size(kReductionNames), "reduction is unknown");
  }
  if (lower == ops::upsample) check.upsample();
  if (lower == ops::cat) check.cat();
  if (lower == ops::lstm) check.lstm();
  if (lower == ops::constant) check.constant();
}

}  // namespace qops
