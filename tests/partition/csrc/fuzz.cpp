// `fuzz SEED ROUNDS BLOB...` damages blobs at random, and runs each one that is still accepted.
// Build it with sanitizers, and with the linker's --wrap for each kernel below.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "layer.h"

using namespace qops::delegate;
using Bytes = std::vector<uint8_t>;

namespace {

constexpr double kMostElements = 20000;

std::mt19937 generator;
long refused_blobs, refused_calls, runs[kOpCount];

size_t below(size_t limit) { return generator() % limit; }

template <typename T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

void demand(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "failed: %s\n", what), std::abort();
}

// The kernels may be built without sanitizers, so all that they are told to touch is checked here.
void check(const void* data, int64_t elements, int32_t dtype) {
  void* begin = const_cast<void*>(data);
  demand(!data || !__asan_region_is_poisoned(begin, elements * element_size(dtype)), "in bounds");
}

void check(const qops_vector& vector, int64_t channels) {
  check(vector.data, channels ? (channels - 1) * vector.stride + 1 : 0, vector.dtype);
}

void check(const qops_tensor& tensor) {
  int64_t last = 0;
  for (int dim = 0; dim < 4; ++dim) last += (tensor.sizes[dim] - 1) * tensor.strides[dim];
  check(tensor.data, last + 1, tensor.dtype);
}

template <typename Args>
void check_epilogue(const Args& args, int64_t channels) {
  check(args.epilogue.residual), check(args.epilogue.slope, channels);
}

template <typename Args>
void check_product(const Args& args, int64_t channels) {
  check(args.weight), check_epilogue(args, channels);
  for (const auto& each : {args.weight.scale, args.weight.zero_point, args.bias}) {
    check(each, channels);
  }
}

template <typename T>
void put(Bytes& bytes, T value) {
  std::memcpy(&bytes[below(sizeof(Blob) / sizeof(T)) * sizeof(T)], &value, sizeof(T));
}

Bytes damaged(Bytes bytes) {
  for (size_t count = 1 + below(3); count--;) {
    const size_t kind = below(8);
    if (kind == 0) put(bytes, one_of<double>({0, -1, 0.3, 2.5, 1e-40, 1e9, 1e300, NAN, INFINITY}));
    if (kind == 1) put(bytes, one_of({INT32_MIN, INT32_MAX, 255, 576, 65536, (1 << 20) - 1}));
    if (kind == 2) bytes[below(bytes.size())] ^= 1 << below(8);
    if (kind == 3) put(bytes, uint8_t(below(8)));
    if (kind > 3) put(bytes, int32_t(below(10)) - 1);
  }
  if (!below(10)) bytes.resize(below(bytes.size() + 32));
  // Else nearly all would stop at the checksum.
  if (bytes.size() >= offsetof(Blob, op)) {
    const uint32_t length = bytes.size();
    std::memcpy(&bytes[offsetof(Blob, length)], &length, 4);
    const uint32_t crc = checksum(bytes.data(), length);
    std::memcpy(&bytes[offsetof(Blob, checksum)], &crc, 4);
  }
  return {bytes.begin(), bytes.end()};  // No spare capacity, so that an overrun shows.
}

// False if it would be too large to be worth running.
bool allocate(const TensorRecord& record, const int64_t* sizes, Bytes& memory, Value& tensor) {
  double count = 1;
  for (int dim = 0; dim < record.rank; ++dim) count *= double(sizes[dim]);
  if (count > kMostElements) return false;
  memory = Bytes(size_t(count) * element_size(record.dtype), uint8_t(generator()));
  tensor = dense(record, sizes, memory.data());
  return true;
}

void call(const Layer& layer) {
  const Blob& blob = layer.blob();
  Value inputs[kMaxArguments], out;
  Bytes memory[kSlots];
  for (Value& each : inputs) each = {Value::kInteger, one_of<int64_t>({-1, 1, 5, 9, INT64_MAX})};
  const int64_t free = one_of({0, 1, 2, 4, 4, 6, 7});
  for (int slot = 0; slot < kOut; ++slot) {
    const TensorRecord& record = blob.tensors[slot];
    if (record.argument < 0) continue;
    int64_t sizes[kMaxRank];
    for (int dim = 0; dim < kMaxRank; ++dim) {
      sizes[dim] = !below(50) ? below(5) : record.sizes[dim] < 0 ? free : record.sizes[dim];
    }
    if (!allocate(record, sizes, memory[slot], inputs[record.argument])) return;
  }
  Operands operands;
  if (layer.prepare(inputs, operands)) return void(++refused_calls);
  if (!allocate(blob.tensors[kOut], operands[kOut].sizes, memory[kOut], out)) return;
  const qops_context context{nullptr, 1, qops_isa(below(qops_best_isa() + 1))};
  ++(layer.run(context, operands, out) ? refused_calls : runs[blob.op]);
}

bool loads(const Bytes& bytes) { return !Layer().load(bytes.data(), bytes.size()); }

// A real accident, which leaves the checksum as it was, never gets past the reader.
void check_accidents(Bytes bytes) {
  demand(loads(bytes), "a whole blob loads");
  for (size_t i = 0; i < bytes.size(); ++i) {
    demand(!loads({bytes.begin(), bytes.begin() + i}), "a truncated blob is refused");
    const uint8_t bit = 1 << below(8);
    bytes[i] ^= bit;
    demand(!loads(bytes), "a flipped bit is refused");
    bytes[i] ^= bit;
  }
}

}  // namespace

#define WRAP(name, checks)                                                    \
  extern "C" decltype(qops_##name) __real_qops_##name;                        \
  extern "C" qops_status __wrap_qops_##name(const qops_context* context,      \
                                            const qops_##name##_args* args) { \
    check(args->x), check(args->out), checks;                                 \
    return __real_qops_##name(context, args);                                 \
  }
WRAP(pixel_shuffle, void())
WRAP(pixel_unshuffle, void())
WRAP(upsample, check_epilogue(*args, args->out.sizes[1]))
WRAP(gemm, check_product(*args, args->weight.sizes[1]))
WRAP(conv2d, check_product(*args, args->weight.sizes[0]))

int main(int count, char** arguments) {
  generator.seed(std::atoi(arguments[1]));
  std::vector<Bytes> blobs;
  for (int i = 3; i < count; ++i) {
    Bytes& bytes = blobs.emplace_back(1 << 16);
    FILE* file = std::fopen(arguments[i], "rb");
    bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
    std::fclose(file);
    check_accidents(bytes);
  }
  for (long round = std::atol(arguments[2]); round--;) {
    const Bytes bytes = damaged(blobs[below(blobs.size())]);
    Layer layer;
    layer.load(bytes.data(), bytes.size()) ? void(++refused_blobs) : call(layer);
  }
  std::printf("%ld %ld", refused_blobs, refused_calls);
  for (long each : runs) std::printf(" %ld", each);
}
