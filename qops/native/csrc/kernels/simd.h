// Vectors as wide as the ISA that this file is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define QOPS_INLINE inline __attribute__((always_inline))

namespace qops::QOPS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectorBytes = 4 * kLanes;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

template <typename Vector>
QOPS_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <typename Vector>
QOPS_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

QOPS_INLINE Floats splat(float value) { return value - Floats{}; }
QOPS_INLINE Ints splat(int32_t value) { return value + Ints{}; }
QOPS_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// `min` and `max` return `b` where either argument is NaN, as the x86 instructions do.
#if defined(__AVX512F__)
QOPS_INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
QOPS_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
QOPS_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
QOPS_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#elif defined(__x86_64__)
QOPS_INLINE Floats min(Floats a, Floats b) { return _mm_min_ps(a, b); }
QOPS_INLINE Floats max(Floats a, Floats b) { return _mm_max_ps(a, b); }
#else
QOPS_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
QOPS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
#endif

// A NaN in `v` stays NaN.
QOPS_INLINE Floats clamp(Floats v, float low, float high) {
  return min(splat(high), max(splat(low), v));
}

// `a * b + c`, fused where the ISA can. The rounding thus differs between ISAs, so ops that must be
// bit-exact, such as those that only move data, cannot use it.
QOPS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Rounds half to even. The magnitude must be below 2^22.
QOPS_INLINE Ints round_to_ints(Floats v) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtps_epi32(0xffff, v));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtps_epi32(v));
#elif defined(__x86_64__)
  return Ints(_mm_cvtps_epi32(v));
#elif defined(__aarch64__)
  return Ints(vcvtnq_s32_f32(v));
#else
  // Adding this constant rounds a float to an integer, which lands in the low bits of the mantissa.
  constexpr float kOnesPlace = 1.5f * (1 << 23);
  return Ints(v + kOnesPlace) - Ints(splat(kOnesPlace));
#endif
}

// Loads `kLanes` bytes, and zero-extends each to a 32-bit lane.
QOPS_INLINE Ints widen_bytes(const uint8_t* source) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(source)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
#elif defined(__x86_64__)
  const __m128i bytes = _mm_cvtsi32_si128(load<int32_t>(source));
  return Ints(_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, __m128i{}), __m128i{}));
#elif defined(__aarch64__)
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(source))))));
#else
  return Ints{source[0], source[1], source[2], source[3]};
#endif
}

using Shorts = int16_t __attribute__((vector_size(kVectorBytes / 2)));

// Loads `kLanes` int16 values, and sign-extends each to a 32-bit lane.
QOPS_INLINE Ints widen_shorts(const uint8_t* source) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Ints(_mm256_cvtepi16_epi32(load<__m128i>(source)));
#else
  return __builtin_convertvector(load<Shorts>(source), Ints);
#endif
}
// Stores the lanes of two vectors as int16. The values must fit.
QOPS_INLINE void narrow_to_shorts(uint8_t* target, Ints first, Ints second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  store(target,
        _mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(first), __m256i(second)), 0xd8));
#else
  store(target, __builtin_convertvector(first, Shorts));
  store(target + sizeof(Shorts), __builtin_convertvector(second, Shorts));
#endif
}

// Stores the low byte of each lane.
QOPS_INLINE void narrow_to_bytes(uint8_t* target, Ints v) {
#if defined(__AVX512F__)
  store(target, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v)));
#elif defined(__AVX2__)
  const __m256i packed = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
  const __m128i high = _mm256_extracti128_si256(packed, 1);
  store(target, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(packed), high)));
#elif defined(__aarch64__)
  const int16x4_t words = vmovn_s32(int32x4_t(v));
  store(target, vget_lane_u32(uint32x2_t(vmovn_s16(vcombine_s16(words, words))), 0));
#else
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = uint8_t(v[lane]);
#endif
}

}  // namespace qops::QOPS_ISA
