// The AVX-512 intrinsics that the kernels use, in AVX2 and plain loops. Included ahead of a source
// file, it lets the 64-byte kernels run on a processor without them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define __AVX512F__ 1
#define QOPS_EMULATED

namespace emulated {

template <typename T, typename Vector>
T element(const Vector& v, int i) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&v) + i * sizeof value, sizeof value);
  return value;
}

// Element `i` is `of(i)`.
template <typename T, typename Vector = __m512i, typename Of>
__attribute__((noinline)) Vector build(const Of& of) {
  Vector v;
  for (size_t i = 0; i < sizeof v / sizeof(T); ++i) {
    const T value = T(of(int(i)));
    std::memcpy(reinterpret_cast<char*>(&v) + i * sizeof value, &value, sizeof value);
  }
  return v;
}

template <typename T>
uint64_t nonzero(__m512i v) {
  uint64_t bits = 0;
  for (size_t i = 0; i < 64 / sizeof(T); ++i) bits |= uint64_t{element<T>(v, int(i)) != 0} << i;
  return bits;
}

#define QOPS_BY_HALVES(name)                                                                   \
  inline __m512i name(__m512i a, __m512i b) {                                                  \
    return build<__m256i>(                                                                     \
        [&](int i) { return _mm256_##name(element<__m256i>(a, i), element<__m256i>(b, i)); }); \
  }
// clang-format off
QOPS_BY_HALVES(adds_epi16) QOPS_BY_HALVES(madd_epi16) QOPS_BY_HALVES(maddubs_epi16)
QOPS_BY_HALVES(max_epi8) QOPS_BY_HALVES(min_epi8) QOPS_BY_HALVES(min_epu16)
QOPS_BY_HALVES(mul_epu32) QOPS_BY_HALVES(mulhi_epi16) QOPS_BY_HALVES(packs_epi16)
QOPS_BY_HALVES(packs_epi32) QOPS_BY_HALVES(packus_epi16) QOPS_BY_HALVES(sad_epu8)
QOPS_BY_HALVES(shuffle_epi8) QOPS_BY_HALVES(subs_epu8) QOPS_BY_HALVES(subs_epu16)
QOPS_BY_HALVES(unpackhi_epi8) QOPS_BY_HALVES(unpacklo_epi8) QOPS_BY_HALVES(unpackhi_epi16)
QOPS_BY_HALVES(unpacklo_epi16)
    // clang-format on

    template <typename To, typename From, typename Result = __m512i, typename Vector>
    Result convert(Vector v) {
  return build<To, Result>([&](int i) { return element<From>(v, i); });
}

template <typename T>
__m512i blend(uint64_t mask, __m512i a, __m512i b) {
  return build<T>([&](int i) { return element<T>(mask >> i & 1 ? b : a, i); });
}

template <typename T>
__m512i permute(__m512i a, __m512i indices, __m512i b) {
  constexpr int kCount = 64 / sizeof(T);
  return build<T>([&](int i) {
    const T index = element<T>(indices, i);
    return element<T>(index & kCount ? b : a, int(index % kCount));
  });
}

inline __m512i insert(__m512i v, __m128i part, int index) {
  return build<__m128i>([&](int i) { return i == index ? part : element<__m128i>(v, i); });
}

inline __m512i shuffle_parts(__m512i a, __m512i b, int order) {
  return build<__m128i>([&](int i) { return element<__m128i>(i < 2 ? a : b, order >> 2 * i & 3); });
}

inline __m512i shuffle_lanes(__m512i v, int order) {
  return build<int32_t>(
      [&](int i) { return element<int32_t>(v, i / 4 * 4 + (order >> i % 4 * 2 & 3)); });
}

inline __m512i load_masked(uint64_t mask, const uint8_t* source) {
  return build<uint8_t>([&](int i) { return mask >> i & 1 ? source[i] : 0; });
}

inline void store_masked(uint8_t* target, uint64_t mask, __m512i v) {
  for (int i = 0; i < 64; ++i) {
    if (mask >> i & 1) target[i] = element<uint8_t>(v, i);
  }
}

inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return build<float, __m512>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

inline __m512 choose(bool larger, __m512 a, __m512 b) {
  return build<float, __m512>(
      [&](int i) { return (larger ? a[i] > b[i] : a[i] < b[i]) ? a[i] : b[i]; });
}

inline __m512i round(__m512 v) {
  return build<__m256i>([&](int i) { return _mm256_cvtps_epi32(element<__m256>(v, i)); });
}

}  // namespace emulated

// The kernels pass `maskz` forms a full mask, but for loads.
#define _mm512_adds_epi16 emulated::adds_epi16
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_max_epi8 emulated::max_epi8
#define _mm512_min_epi8 emulated::min_epi8
#define _mm512_min_epu16 emulated::min_epu16
#define _mm512_mulhi_epi16 emulated::mulhi_epi16
#define _mm512_packs_epi16 emulated::packs_epi16
#define _mm512_packs_epi32 emulated::packs_epi32
#define _mm512_packus_epi16 emulated::packus_epi16
#define _mm512_sad_epu8 emulated::sad_epu8
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_subs_epu8 emulated::subs_epu8
#define _mm512_subs_epu16 emulated::subs_epu16
#define _mm512_unpackhi_epi8 emulated::unpackhi_epi8
#define _mm512_unpacklo_epi8 emulated::unpacklo_epi8
#define _mm512_unpackhi_epi16 emulated::unpackhi_epi16
#define _mm512_unpacklo_epi16 emulated::unpacklo_epi16
#define _mm512_cvtepu8_epi16 emulated::convert<uint16_t, uint8_t>
#define _mm512_cvtepi8_epi16 emulated::convert<int16_t, int8_t>
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_inserti32x4 emulated::insert
#define _mm512_mask_blend_epi8 emulated::blend<uint8_t>
#define _mm512_mask_blend_epi16 emulated::blend<uint16_t>
#define _mm512_mask_storeu_epi8 emulated::store_masked
#define _mm512_maskz_broadcast_i32x4(_, v) emulated::build<__m128i>([&](int) { return v; })
#define _mm512_maskz_cvtepi32_epi8(_, v) emulated::convert<uint8_t, uint32_t, __m128i>(v)
#define _mm512_maskz_cvtepu8_epi32(_, v) emulated::convert<uint32_t, uint8_t>(v)
#define _mm512_maskz_cvtps_epi32(_, v) emulated::round(v)
#define _mm512_maskz_extracti32x4_epi32(_, v, i) emulated::element<__m128i>(v, i)
#define _mm512_maskz_loadu_epi8 emulated::load_masked
#define _mm512_maskz_max_ps(_, a, b) emulated::choose(true, a, b)
#define _mm512_maskz_min_ps(_, a, b) emulated::choose(false, a, b)
#define _mm512_maskz_mul_epu32(_, a, b) emulated::mul_epu32(a, b)
#define _mm512_maskz_permutexvar_epi32(_, indices, v) emulated::permute<uint32_t>(v, indices, v)
#define _mm512_maskz_shuffle_epi32(_, v, order) emulated::shuffle_lanes(v, order)
#define _mm512_maskz_shuffle_i64x2(_, a, b, order) emulated::shuffle_parts(a, b, order)
#define _mm512_movepi8_mask(v) emulated::nonzero<uint8_t>((v) & int64_t(0x8080808080808080))
#define _mm512_permutex2var_epi16 emulated::permute<uint16_t>
#define _mm512_permutex2var_epi64 emulated::permute<uint64_t>
#define _mm512_set1_epi16(value) emulated::build<int16_t>([](int) { return value; })
#define _mm512_test_epi16_mask(a, b) emulated::nonzero<uint16_t>((a) & (b))
#define _mm512_test_epi32_mask(a, b) uint32_t(emulated::nonzero<uint32_t>((a) & (b)))
#define _mm512_zextsi128_si512(v) emulated::insert(__m512i{}, v, 0)
