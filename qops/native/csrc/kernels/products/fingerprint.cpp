#include "fingerprint.h"

#include <atomic>

#include "parallel.h"

namespace qops::QOPS_ISA::products {
namespace {

using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));

constexpr int64_t kChunkBytes = 64 << 10;
constexpr int kStreams = 4;

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
  return hash ^ hash >> 29;
}

// Multiplies the two 32-bit halves of each 64-bit element.
QOPS_INLINE Longs multiply_halves(Longs v) {
#if defined(__AVX512F__)
  return Longs(_mm512_maskz_mul_epu32(0xff, Register(v), Register(v >> 32)));
#elif defined(QOPS_X86)
  return Longs(QOPS_X86(mul_epu32, v, v >> 32));
#else
  return (v & 0xffffffff) * (v >> 32);
#endif
}

// As in the NH hash of UMAC, each position has its own key, so reordering codes changes the sum.
uint64_t hash_chunk(const uint8_t* bytes, int64_t count, uint64_t hash) {
  Sums key;
  for (int lane = 0; lane < kLanes; ++lane) key[lane] = uint32_t(mix(0, lane)) | 1;
  Longs sums[kStreams] = {};
  const auto add = [&](int stream, Longs v) __attribute__((always_inline)) {
    // Adding `v` keeps a half in the hash even if the other half cancels its key.
    sums[stream] += multiply_halves(v ^ Longs(key)) + v;
  };
  int64_t i = 0;
  for (; i + kStreams * kVectorBytes <= count; i += kStreams * kVectorBytes) {
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) add(s, load<Longs>(bytes + i + s * kVectorBytes));
    key *= 0x2c9277b5;
  }
#pragma GCC unroll 4
  for (int s = 0; s < kStreams; ++s, i += kVectorBytes) {
    if (i < count) add(s, Longs(load_first(bytes + i, std::min<int64_t>(kVectorBytes, count - i))));
  }
  uint64_t words[sizeof sums / 8], total = 0;
  std::memcpy(words, sums, sizeof sums);
  for (uint64_t word : words) total += mix(hash += 0x632be59bd9b4e019, word);
  return total;
}

uint64_t fingerprint(const Context& context, const uint8_t* bytes, int64_t count) {
  std::atomic<uint64_t> total{0};
  parallel_for(context, ceil_div(count, kChunkBytes), 2, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t first = chunk * kChunkBytes;
      total += hash_chunk(bytes + first, std::min(kChunkBytes, count - first), mix(1, chunk));
    }
  });
  return total;
}

}  // namespace

bool is_dense(const qops_tensor& t) {
  int64_t filled = 1;
  for (int round = 0; round < 4; ++round) {
    for (int i = 0; i < 4; ++i) {
      if (t.strides[i] == filled) filled *= t.sizes[i];
    }
  }
  return filled == t.sizes[0] * t.sizes[1] * t.sizes[2] * t.sizes[3];
}

bool is_cacheable(const Product& product) {
  return product.cache && !product.weight_image_stride &&
         (product.is_constant || is_dense(product.weight));
}

std::shared_ptr<void> find_packed(const Context& context, const Product& product,
                                  const Panels& panels, int format, int64_t bytes,
                                  const std::function<void(void*)>& fill) {
  const qops_tensor& weight = product.weight;
  uint64_t layout = 0;
  for (int64_t fact : {int64_t{format}, int64_t{kLanes}, int64_t{kLaneDepth}, int64_t{weight.dtype},
                       panels.phases(), product.groups, weight.place.offset}) {
    layout = mix(layout, fact);
  }
  for (int i = 0; i < 4; ++i) layout = mix(mix(layout, weight.sizes[i]), weight.strides[i]);

  uint64_t& known = *product.fingerprint;
  if (!known) {
    known = product.is_constant
                ? mix(0, reinterpret_cast<uintptr_t>(weight.data))
                : fingerprint(context, product.filter(0, 0), product.channels() * product.depth());
  }
  // Word operands are packed with their zero points subtracted, so those are part of the content.
  uint64_t content = known;
  const int64_t zeros = weight.zero_point.stride && !product.is_constant ? product.channels() : 1;
  for (int64_t c = 0; !kByteOperands && c < zeros; ++c)
    content = mix(content, zero_point(weight, c));
  return product.cache->get(layout, context.purpose == Purpose::kReserve ? 0 : content | 1, bytes,
                            fill);
}

}  // namespace qops::QOPS_ISA::products
