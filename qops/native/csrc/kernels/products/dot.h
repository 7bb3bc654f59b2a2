// The operand types of this ISA's multiply-add (`dot`, which its file in isa/ defines), the
// conversion of stored codes to operands, and the lane shuffles that the product kernels share.
#pragma once

#include <type_traits>
#include <utility>

#include QOPS_ISA_FILE
#include "requantize.h"

namespace qops::QOPS_ISA::products {

#ifdef QOPS_SHORT_SUMS
constexpr bool kHasShortSums = true;
#else
constexpr bool kHasShortSums = false;
#endif

#ifndef QOPS_MATRIX_UNIT
using MatrixUnit = NoMatrixUnit;
#endif

constexpr bool kByteOperands = kOperandKind != OperandKind::kWords;
constexpr bool kSignedCodes = kOperandKind == OperandKind::kSignedBytes;
using Operand = std::conditional_t<kByteOperands, uint8_t, uint16_t>;
// The operands in one 32-bit lane, and in one vector.
constexpr int kLaneDepth = 4 / sizeof(Operand);
constexpr int kVectorDepth = kLanes * kLaneDepth;

using Operands = Operand __attribute__((vector_size(kVectorBytes)));
using Register = long long __attribute__((vector_size(kVectorBytes)));

// A compile-time shuffle: lane `i` of the result is lane `Pattern::at(i)` of `a` followed by `b`.
template <typename Pattern, int... kLane>
QOPS_INLINE Sums select_lanes(Sums a, Sums b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(kLane)...);
#else
  return __builtin_shuffle(a, b, Sums{Pattern::at(kLane)...});
#endif
}

template <typename Pattern>
QOPS_INLINE Sums select_lanes(Sums a, Sums b) {
  return select_lanes<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance>
struct SwapLanes {
  static constexpr uint32_t at(int lane) { return lane ^ kDistance; }
};

template <int kDistance>
QOPS_INLINE Sums swap_lanes(Sums v) {
  return select_lanes<SwapLanes<kDistance> >(v, v);
}

// A run-time shuffle: lane `i` of the result is lane `lanes[i] % kLanes` of `v`.
QOPS_INLINE Sums permute_lanes(Sums v, Sums lanes) {
#if defined(__AVX512F__)
  return Sums(_mm512_maskz_permutexvar_epi32(0xffff, Register(lanes), Register(v)));
#elif defined(__AVX2__)
  return Sums(_mm256_permutevar8x32_epi32(Register(v), Register(lanes)));
#else
  Sums result{};
  for (int i = 0; i < kLanes; ++i) result[i] = v[lanes[i] % kLanes];
  return result;
#endif
}

template <int kFirst>
struct EveryOtherLane {
  static constexpr uint32_t at(int lane) { return 2 * lane + kFirst; }
};

// A horizontal add: the sums of adjacent pairs of lanes, first those of `a` and then those of `b`.
QOPS_INLINE Sums add_neighbours(Sums a, Sums b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Sums(_mm256_permute4x64_epi64(_mm256_hadd_epi32(Register(a), Register(b)), 0xd8));
#else
  return select_lanes<EveryOtherLane<0> >(a, b) + select_lanes<EveryOtherLane<1> >(a, b);
#endif
}

// Reduces each of `count` runs of `length` lanes to its sum, in place. `length` is a power of two.
// The vector after the last run may be read.
QOPS_INLINE void add_runs(Sums* sums, int64_t count, int length) {
  for (; length > 1; length /= 2) {
    const int64_t results = ceil_div(count * length, 2 * kLanes);
    for (int64_t i = 0; i < results; ++i) sums[i] = add_neighbours(sums[2 * i], sums[2 * i + 1]);
  }
}

// Loads half a vector of bytes, and zero-extends each to 16 bits.
QOPS_INLINE Words widen_to_words(const void* source) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu8_epi16(load<__m256i>(source)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi16(load<__m128i>(source)));
#else
  return Words(zip<false>(Bytes(Register{load<long long>(source), 0}), Bytes{}));
#endif
}

// Loads operands as 16-bit words, whichever width they have.
QOPS_INLINE Words load_words(const Operand* source) {
  return kByteOperands ? widen_to_words(source) : load<Words>(source);
}

// Tracks the largest absolute value seen at each position of a vector of signed 16-bit words.
class Magnitudes {
 public:
  QOPS_INLINE void add(Words words) {
    const Signed v = Signed(words);
    low_ = v < low_ ? v : low_, high_ = v > high_ ? v : high_;
  }

  int32_t operator[](int word) const { return std::max(-low_[word], +high_[word]); }

  int32_t largest() const {
    int32_t found = 0;
    for (int word = 0; word < 2 * kLanes; ++word) found = std::max(found, (*this)[word]);
    return found;
  }

 private:
  using Signed = int16_t __attribute__((vector_size(kVectorBytes)));

  Signed low_{}, high_{};
};

// Copies up to a vector of bytes as two moves that may overlap.
template <int kMove = kVectorBytes / 2>
QOPS_INLINE void copy_short(uint8_t* target, const uint8_t* source, int64_t count) {
  if (count >= kMove) {
    std::memcpy(target, source, kMove);
    std::memcpy(target + count - kMove, source + count - kMove, kMove);
  } else if constexpr (kMove > 1) {
    copy_short<kMove / 2>(target, source, count);
  }
}

// Loads `count` bytes, at least one, and zeroes the rest of the vector. Nothing past them is read.
QOPS_INLINE Bytes load_first(const uint8_t* source, int64_t count) {
#if defined(__AVX512F__)
  return Bytes(_mm512_maskz_loadu_epi8(~uint64_t{0} >> (64 - count), source));
#else
#if defined(__AVX2__)
  if (count % 4 == 0) {
    const Ints mask = Ints{0, 4, 8, 12, 16, 20, 24, 28} < int32_t(count);
    return Bytes(_mm256_maskload_epi32(reinterpret_cast<const int*>(source), Register(mask)));
  }
#endif
  uint8_t bytes[kVectorBytes] = {};
  copy_short(bytes, source, count);
  return load<Bytes>(bytes);
#endif
}

QOPS_INLINE void store_first(uint8_t* target, Bytes v, int64_t count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(target, ~uint64_t{0} >> (64 - count), Register(v));
#else
  copy_short(target, reinterpret_cast<const uint8_t*>(&v), count);
#endif
}

QOPS_INLINE Operands load_operands(const uint8_t* source) {
  return kByteOperands ? load<Operands>(source) : Operands(widen_to_words(source));
}

// Turns the first kVectorDepth bytes of `v` into operands, widening them if operands are words.
QOPS_INLINE Operands to_operands(Bytes v) {
  return load_operands(reinterpret_cast<const uint8_t*>(&v));
}

// The zero point of a tensor's codes once `sign_flip` has made them unsigned.
inline int32_t unsigned_zero(const qops_tensor& t, int64_t channel = 0) {
  return zero_point(t, channel) + sign_flip(t);
}

// Turns stored bytes into operands, one or a vector at a time. Flipping the sign bit gives a byte
// the signedness that `dot` takes. Word operands also have their zero point subtracted, while byte
// operands keep theirs, and the kernel corrects the sums for it.
struct Encoding {
  Operand flip, zero;
  uint16_t shift = 0, mask = 0xff;  // Staging uses these to pick a byte of a 16-bit code.

  static Encoding of_codes(const qops_tensor& x) {
    const uint8_t to_signed = kSignedCodes ? 0x80 : 0;
    return {Operand(sign_flip(x) ^ to_signed), Operand(unsigned_zero(x) ^ to_signed)};
  }

  // Encodes each 16-bit code whole, as one word operand. A code too far from its zero point wraps.
  static Encoding of_words(const qops_tensor& x) { return {0, Operand(zero_point(x)), 0, 0xffff}; }

  // With byte operands, the weights must be symmetric: see `fits_byte_operands`.
  static Encoding of_weights(const qops_tensor& weight, int64_t channel) {
    if (kByteOperands) return {Operand(sign_flip(weight) ^ 0x80), 0};
    return {sign_flip(weight), Operand(unsigned_zero(weight, channel))};
  }

  template <typename T>
  QOPS_INLINE T operator()(T bytes) const {
    return kByteOperands ? T(bytes ^ flip) : T((bytes ^ flip) - zero);
  }

  // The operand that stands for the real value 0.
  Operand padding() const { return kByteOperands ? zero : 0; }
};

// The bytes in one code of `x`.
inline int bytes_of(const qops_tensor& x) { return is_wide(x) ? 2 : 1; }

// Returns `x` with the dtype and zero point of its byte `i`, where byte 0 is the low one.
inline qops_tensor byte_of(const qops_tensor& x, int i) {
  if (!is_wide(x)) return x;
  qops_tensor part = x;
  part.dtype = i ? QOPS_INT8 : QOPS_UINT8;
  part.zero_point = {nullptr, 0, double(i ? zero_point(x) >> 8 : zero_point(x) & 0xff)};
  return part;
}

}  // namespace qops::QOPS_ISA::products
