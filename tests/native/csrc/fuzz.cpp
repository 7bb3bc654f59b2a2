// `fuzz SEED ROUNDS BLOB...` damages blobs at random, and runs each one that is still accepted.
// Build it with sanitizers. With STAND_IN, the kernels only check what they are told to touch.
#include <sanitizer/asan_interface.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>

#include "plan.h"

using namespace qops;
using Bytes = std::vector<uint8_t>;

namespace {

constexpr int64_t kMostElements = 20000;

std::mt19937 generator;
long refused_blobs, refused_calls, runs;

size_t below(size_t limit) { return generator() % limit; }

template <typename T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

void demand(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "failed: %s\n", what), std::abort();
}

// An input as the whole blob describes it.
struct Input {
  qops_dtype dtype;
  Sizes sizes;
  Order order;
};

struct Seed {
  Bytes bytes;
  std::vector<Input> inputs;
  std::vector<size_t> fields;  // Where the numbers lie.
};

template <typename T>
void put(Bytes& bytes, size_t place, T value) {
  if (place + sizeof value <= bytes.size()) std::memcpy(&bytes[place], &value, sizeof value);
}

Bytes damaged(const Seed& seed) {
  Bytes bytes = seed.bytes;
  for (size_t count = 1 + below(2); count--;) {
    const size_t kind = below(8), place = seed.fields[below(seed.fields.size())];
    if (kind == 0)
      put(bytes, place, one_of<double>({0, -1, 0.3, 2.5, 1e-40, 1e9, 1e300, NAN, INFINITY}));
    if (kind == 1) put(bytes, place, one_of<int64_t>({INT64_MIN, INT64_MAX, -1, -3, 1ll << 33}));
    if (kind == 2)
      put(bytes, place, one_of({INT32_MIN, INT32_MAX, 255, 576, 65536, (1 << 20) - 1}));
    if (kind == 3) bytes[below(bytes.size())] ^= 1 << below(8);
    if (kind > 3) put(bytes, place, int32_t(below(10)));
  }
  if (!below(20)) bytes.resize(sizeof(Header) + below(bytes.size()));
  seal(bytes.data(), bytes.size());     // Else nearly all would stop at the checksum.
  return {bytes.begin(), bytes.end()};  // No spare capacity, so that an overrun shows.
}

void call(qops_program* program, const Seed& seed) {
  std::vector<View> views;
  std::vector<Bytes> memory;
  std::vector<qops_value> inputs;
  const int64_t free = one_of({0, 1, 2, 4, 4, 6, 7, 12});
  for (Input input : seed.inputs) {
    for (int64_t& size : input.sizes) size = !below(50) ? below(5) : size < 0 ? free : size;
    const View& view = views.emplace_back(View::dense(input.sizes, input.dtype, input.order));
    const bool is_number = input.dtype == QOPS_OTHER_DTYPE;
    memory.emplace_back(is_number ? 0 : view.count() * element_size(view.dtype),
                        uint8_t(generator()));
    inputs.push_back({memory.back().data(), view.sizes.data(), view.strides.data(),
                      is_number ? -1 : view.rank(), view.dtype,
                      one_of<int64_t>({-1, 1, 5, 9, 9, 9, INT64_MAX}), nullptr});
  }
  const qops_options options{nullptr, 1, int32_t(below(8)), one_of({0, 32}), int32_t(below(6))};
  const qops_plan* plan;
  if (qops_reshape(program, &options, inputs.data(), int32_t(inputs.size()), &plan))
    return void(++refused_calls);
  bool is_small = qops_arena_bytes(plan) <= kMostElements;
  std::vector<void*> outputs;
  for (int i = 0; is_small && i < qops_output_count(program); ++i) {
    const qops_value& out = qops_outputs(plan)[i];
    const int64_t count = count_of({out.sizes, out.sizes + out.rank});
    if ((is_small = count <= kMostElements))
      outputs.push_back(memory.emplace_back(count * element_size(out.dtype)).data());
  }
  if (is_small) ++(qops_run(plan, inputs.data(), outputs.data(), nullptr) ? refused_calls : runs);
  qops_release(plan);
}

bool loads(const Bytes& bytes, const Seed* then_call = nullptr) {
  qops_program* program;
  if (qops_create(bytes.data(), bytes.size(), &program)) return false;
  if (then_call) call(program, *then_call);
  qops_delete(program);
  return true;
}

// A real accident, which leaves the checksum as it was, never gets past the reader.
void check_accidents(Bytes bytes) {
  demand(loads(bytes), "a whole blob loads");
  for (size_t i = 0; i < bytes.size(); i += 1 + i / 256) {
    demand(!loads({bytes.begin(), bytes.begin() + i}), "a truncated blob is refused");
    const uint8_t bit = 1 << below(8);
    bytes[i] ^= bit;
    demand(!loads(bytes), "a flipped bit is refused");
    bytes[i] ^= bit;
  }
}

void find_fields(const Item& item, size_t& place, std::vector<size_t>& fields) {
  if (item && item.tag != Item::kText && item.tag != Item::kList) fields.push_back(place + 1);
  place += 1 + 8 * bool(item) + item.text.size();
  for (const Item& each : item.items) find_fields(each, place, fields);
}

Seed read_seed(const char* path) {
  std::ifstream file(path, std::ios::binary);
  Seed seed{{std::istreambuf_iterator<char>(file), {}}, {}, {}};
  const Item nodes{Item::kList, 0, 0, {}, read_blob(seed.bytes.data(), seed.bytes.size()).nodes};
  size_t place = sizeof(Header);
  if (seed.bytes[offsetof(Header, version)] != 1) find_fields(nodes, place, seed.fields);
  for (; place < 576; place += 4) seed.fields.push_back(place);
  for (const Item& node : nodes.items) {
    if (node[0].text == "number") seed.inputs.push_back({QOPS_OTHER_DTYPE, {}, {}});
    if (node[0].text != "input") continue;
    Input& input = seed.inputs.emplace_back(Input{qops_dtype(node[2].integer), {}, {}});
    for (const Item& size : node[4].items) input.sizes.push_back(size.integer);
    for (const Item& dim : node[5].items) input.order.push_back(dim.integer);
  }
  return seed;
}

}  // namespace

#ifdef STAND_IN
int32_t qops_best_isa(int32_t) { return 0; }

void qops::launch(Kernel kernel, int32_t, const Context& context, const Args& args) {
  const auto check = [](const void* data, int64_t last, qops_dtype dtype) {
    demand(!data || (last >= 0 && !__asan_region_is_poisoned(const_cast<void*>(data),
                                                             (last + 1) * element_size(dtype))),
           "in bounds");
  };
  if (context.purpose != Purpose::kRun) return;
  for (const qops_tensor* t : {&args.x, &args.weight, &args.out, &args.factor, &args.slope,
                               &args.epilogue.residual, &args.masks[0], &args.masks[1]}) {
    int64_t last = 0;
    for (int dim = 0; dim < 4; ++dim) last += (t->sizes[dim] - 1) * t->strides[dim];
    check(t->data, last, t->dtype);
  }
  const int64_t* sizes = args.out.sizes;
  const int64_t channels = args.weight.data ? args.weight.sizes[kernel != Kernel::conv2d]
                           : kernel == Kernel::attention
                               ? sizes[1] * sizes[3]
                               : sizes[1 + (kernel == Kernel::layer_norm)];
  for (const qops_vector& v : {args.weight.scale, args.weight.zero_point, args.bias, args.x.scale,
                               args.epilogue.slope, args.norm_weight, args.gains}) {
    check(v.data, (channels - 1) * v.stride, v.dtype);
  }
}
#endif

int main(int count, char** arguments) {
  generator.seed(std::atoi(arguments[1]));
  std::vector<Seed> seeds;
  for (int i = 3; i < count; ++i)
    check_accidents(seeds.emplace_back(read_seed(arguments[i])).bytes);
  for (long round = std::atol(arguments[2]); round--;) {
    const Seed& seed = seeds[below(seeds.size())];
    refused_blobs += !loads(damaged(seed), &seed);
  }
  std::printf("%ld %ld %ld", refused_blobs, refused_calls, runs);
}
