// Byte shuffles on vectors. A "part" is 16 bytes of a vector (Intel's "128-bit lane"). Most of
// these functions work within each part, as the x86 instructions do.
#pragma once

#include <algorithm>

#include "simd.h"

#if defined(__AVX512F__)
#define QOPS_X86(name, a, b) _mm512_##name(__m512i(a), __m512i(b))
#elif defined(__AVX2__)
#define QOPS_X86(name, a, b) _mm256_##name(__m256i(a), __m256i(b))
#elif defined(__x86_64__)
#define QOPS_X86(name, a, b) _mm_##name(__m128i(a), __m128i(b))
#elif defined(__clang__)
#define QOPS_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define QOPS_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Bytes{__VA_ARGS__})
#endif

namespace qops::QOPS_ISA {

constexpr int kPartBytes = 16;
constexpr int kParts = kVectorBytes / kPartBytes;

using Part = uint8_t __attribute__((vector_size(kPartBytes)));
using Words = uint16_t __attribute__((vector_size(kVectorBytes)));

QOPS_INLINE Bytes min(Bytes a, Bytes b) { return a < b ? a : b; }
QOPS_INLINE Bytes max(Bytes a, Bytes b) { return a > b ? a : b; }

// Loads part `i` of the vector from `base + offsets[i]`.
QOPS_INLINE Bytes load_parts(const uint8_t* base, const int64_t* offsets) {
#if defined(__AVX512F__)
  __m512i v = _mm512_zextsi128_si512(load<__m128i>(base + offsets[0]));
  v = _mm512_inserti32x4(v, load<__m128i>(base + offsets[1]), 1);
  v = _mm512_inserti32x4(v, load<__m128i>(base + offsets[2]), 2);
  return Bytes(_mm512_inserti32x4(v, load<__m128i>(base + offsets[3]), 3));
#elif defined(__AVX2__)
  return Bytes(
      _mm256_set_m128i(load<__m128i>(base + offsets[1]), load<__m128i>(base + offsets[0])));
#else
  return load<Bytes>(base + offsets[0]);
#endif
}

template <int kIndex>
QOPS_INLINE Part part(Bytes v) {
#if defined(__AVX512F__)
  return Part(_mm512_maskz_extracti32x4_epi32(0xff, __m512i(v), kIndex));
#elif defined(__AVX2__)
  return Part(_mm256_extracti128_si256(__m256i(v), kIndex));
#else
  return v;
#endif
}

template <int kIndex = 0>
QOPS_INLINE void store_parts(uint8_t* base, const int64_t* offsets, Bytes v) {
  store(base + offsets[kIndex], part<kIndex>(v));
  if constexpr (kIndex + 1 < kParts) store_parts<kIndex + 1>(base, offsets, v);
}

// Interleaves the parts in the first or second half of `a` with those in the same half of `b`.
template <bool kSecondHalf>
QOPS_INLINE Bytes zip_parts(Bytes a, Bytes b) {
#if defined(__AVX512F__)
  const __m512i order = __m512i{0, 1, 8, 9, 2, 3, 10, 11} + 4 * kSecondHalf;
  return Bytes(_mm512_permutex2var_epi64(__m512i(a), order, __m512i(b)));
#elif defined(__AVX2__)
  return Bytes(_mm256_permute2x128_si256(__m256i(a), __m256i(b), kSecondHalf ? 0x31 : 0x20));
#else
  return kSecondHalf ? b : a;
#endif
}

// Returns the even or odd parts of `a`, then those of `b`. Only valid if `kParts` is above 1.
template <bool kOddOfA, bool kOddOfB>
QOPS_INLINE Bytes unzip_parts(Bytes a, [[maybe_unused]] Bytes b) {
#if defined(__AVX512F__)
  constexpr int kOrder = 0x88 + 0x05 * kOddOfA + 0x50 * kOddOfB;
  return Bytes(_mm512_maskz_shuffle_i64x2(0xff, __m512i(a), __m512i(b), kOrder));
#elif defined(__AVX2__)
  return Bytes(_mm256_permute2x128_si256(__m256i(a), __m256i(b), 0x20 + kOddOfA + 0x10 * kOddOfB));
#else
  return a;
#endif
}

// Within each part, interleaves the bytes in the first or second half of `a` and of `b`.
template <bool kSecondHalf>
QOPS_INLINE Bytes zip(Bytes a, Bytes b) {
#ifdef QOPS_X86
  return Bytes(kSecondHalf ? QOPS_X86(unpackhi_epi8, a, b) : QOPS_X86(unpacklo_epi8, a, b));
#else
  return kSecondHalf
             ? QOPS_SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
             : QOPS_SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
#endif
}

template <bool kSecondHalf>
QOPS_INLINE Words zip(Words a, Words b) {
#ifdef QOPS_X86
  return Words(kSecondHalf ? QOPS_X86(unpackhi_epi16, a, b) : QOPS_X86(unpacklo_epi16, a, b));
#else
  const Bytes x = Bytes(a), y = Bytes(b);
  return Words(
      kSecondHalf ? QOPS_SHUFFLE(x, y, 8, 9, 24, 25, 10, 11, 26, 27, 12, 13, 28, 29, 14, 15, 30, 31)
                  : QOPS_SHUFFLE(x, y, 0, 1, 16, 17, 2, 3, 18, 19, 4, 5, 20, 21, 6, 7, 22, 23));
#endif
}

// In each part, the low byte of every word of `a`, then of `b`. The high bytes must be zero.
QOPS_INLINE Bytes narrow(Words a, Words b) {
#ifdef QOPS_X86
  return Bytes(QOPS_X86(packus_epi16, a, b));
#else
  return QOPS_SHUFFLE(Bytes(a), Bytes(b), 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28,
                      30);
#endif
}

// Swaps the two 8-byte halves of each part.
QOPS_INLINE Bytes swap_halves(Bytes v) {
#if defined(__AVX512F__)
  return Bytes(_mm512_maskz_shuffle_epi32(0xffff, __m512i(v), _MM_PERM_BADC));
#elif defined(__AVX2__)
  return Bytes(_mm256_shuffle_epi32(__m256i(v), 0x4e));
#else
  return Bytes(Ints{Ints(v)[2], Ints(v)[3], Ints(v)[0], Ints(v)[1]});
#endif
}

// `table[indices[i]]`, for indices below 16.
QOPS_INLINE Part look_up(Part table, Part indices) {
#if defined(__SSSE3__)
  return Part(_mm_shuffle_epi8(__m128i(table), __m128i(indices)));
#elif defined(__aarch64__)
  return Part(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  Part result{};
  for (int i = 0; i < kPartBytes; ++i) result[i] = table[indices[i]];
  return result;
#endif
}

#ifdef __AVX2__
// Broadcasts 16 bytes to every part.
QOPS_INLINE Bytes in_every_part(const uint8_t* bytes) {
#ifdef __AVX512F__
  return Bytes(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(bytes)));
#else
  return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(bytes)));
#endif
}

// `pshufb`: looks up each byte of `x` in the same part of `table`, by its low four bits. A byte
// whose top bit is set gives zero.
QOPS_INLINE Bytes pick(Bytes table, Bytes x) { return Bytes(QOPS_X86(shuffle_epi8, table, x)); }
#endif

// Packs the lanes of four vectors into bytes, in order, clamping each to 0..255.
QOPS_INLINE Bytes saturate(const Ints (&v)[4]) {
#ifdef QOPS_X86
  const auto packed =
      QOPS_X86(packus_epi16, QOPS_X86(packs_epi32, v[0], v[1]), QOPS_X86(packs_epi32, v[2], v[3]));
#endif
#if defined(__AVX512F__)
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bytes(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(order), packed));
#elif defined(__AVX2__)
  return Bytes(_mm256_permutevar8x32_epi32(packed, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#elif defined(__x86_64__)
  return Bytes(packed);
#elif defined(__aarch64__)
  const int16x8_t low = vqmovn_high_s32(vqmovn_s32(int32x4_t(v[0])), int32x4_t(v[1]));
  const int16x8_t high = vqmovn_high_s32(vqmovn_s32(int32x4_t(v[2])), int32x4_t(v[3]));
  return Bytes(vqmovun_high_s16(vqmovun_s16(low), high));
#else
  Bytes result{};
  for (int i = 0; i < 16; ++i) result[i] = uint8_t(std::clamp(v[i / 4][i % 4], 0, 255));
  return result;
#endif
}

// Calls `body(i)` so that the spans `i..i + kWidth` cover 0..count. The last span moves back to
// overlap its neighbour, so it runs past the end only if `count` is below `kWidth`.
template <int kWidth = kVectorBytes, typename Body>
QOPS_INLINE void for_each_span(int64_t count, const Body& body) {
  const int64_t last = std::max<int64_t>(count - kWidth, 0);
  for (int64_t i = 0; i < count; i += kWidth) body(std::min(i, last));
}

}  // namespace qops::QOPS_ISA
