#include "byte_table.h"

#include "bytes.h"

namespace qops::QOPS_ISA {
namespace {

template <typename Function>
QOPS_INLINE void apply(int64_t count, const uint8_t* source, uint8_t* target, Function function) {
  for_each_span(count, [=](int64_t i) { store(target + i, function(load<Bytes>(source + i))); });
}

}  // namespace

#if defined(__AVX512F__)

// Without AVX-512 VBMI, the widest permute looks up 64 16-bit words. So each word holds the results
// for both x and x + 128: bit 6 of x picks one of two permutes, and bit 7 picks the byte.
void ByteTable::apply_table(int64_t count, const uint8_t* source, uint8_t* target) const {
  __m512i pairs[4];
  for (int i = 0; i < 4; ++i) {
    const auto words = [&](int start) {
      return Words(_mm512_cvtepu8_epi16(load<__m256i>(results_ + start + 32 * i)));
    };
    pairs[i] = __m512i(words(0) | words(128) << 8);
  }
  const auto pair_for = [&](Words x) {
    return Words(
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(__m512i(x), _mm512_set1_epi16(64)),
                                _mm512_permutex2var_epi16(pairs[0], __m512i(x), pairs[1]),
                                _mm512_permutex2var_epi16(pairs[2], __m512i(x), pairs[3])));
  };
  apply(count, source, target, [&](Bytes x) {
    const Words even = pair_for(Words(x)), odd = pair_for(Words(x) >> 8);
    const Words low = (even & 0xff) | odd << 8, high = even >> 8 | (odd & 0xff00);
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(__m512i(x)), __m512i(low), __m512i(high));
  });
}

#elif defined(__AVX2__)

void ByteTable::apply_table(int64_t count, const uint8_t* source, uint8_t* target) const {
  const auto select = [](Words top_bit, Bytes set, Bytes clear) {
    return Bytes(_mm256_blendv_epi8(__m256i(clear), __m256i(set), __m256i(top_bit)));
  };
  // `pshufb` looks up only 16 entries, so look in all 16 rows of the table by the low four bits,
  // and select among the rows by the high four.
  Bytes rows[16];
  for (int i = 0; i < 16; ++i) rows[i] = in_every_part(results_ + 16 * i);
  apply(count, source, target, [&](Bytes x) {
    const auto one = [&](int i) { return pick(rows[i], x) | pick(rows[i + 8], x ^ 0x80); };
    const auto two = [&](int i) { return select(Words(x) << 3, one(i + 1), one(i)); };
    const auto four = [&](int i) { return select(Words(x) << 2, two(i + 2), two(i)); };
    return select(Words(x) << 1, four(4), four(0));
  });
}

#else

void ByteTable::apply_table(int64_t count, const uint8_t* source, uint8_t* target) const {
#if defined(__aarch64__)
  uint8x16x4_t quarters[4];
  for (int i = 0; i < 4; ++i) quarters[i] = vld1q_u8_x4(results_ + 64 * i);
  apply(count, source, target, [&](Bytes x) {
    uint8x16_t y = vqtbl4q_u8(quarters[0], uint8x16_t(x));
    for (int i = 1; i < 4; ++i) y = vqtbx4q_u8(y, quarters[i], uint8x16_t(x - uint8_t(64 * i)));
    return y;
  });
#else
  for (int64_t i = 0; i < count; ++i) target[i] = results_[source[i]];
#endif
}

#endif

#ifdef __AVX2__

void ByteTable::apply_line(int64_t count, const uint8_t* source, uint8_t* target) const {
  const Line line = line_;
  const Bytes nudges = in_every_part(line.nudges);
  const auto scale = [=](Bytes x) {
    const Bytes fractions = pick(nudges, x & 15);
    return line.fixed.join(line.fixed.scale<false>(0, x, fractions),
                           line.fixed.scale<true>(0, x, fractions));
  };
  const Bytes low = Bytes{} + uint8_t(line.low), high = Bytes{} + uint8_t(line.high);
  if (!line.flip_in && !line.flip_out && line.low == -128 && line.high == 127) {
    return apply(count, source, target, scale);
  }
  apply(count, source, target, [=](Bytes x) {
    const auto y = QOPS_X86(max_epi8, scale(x ^ line.flip_in), low);
    return Bytes(QOPS_X86(min_epi8, y, high)) ^ line.flip_out;
  });
}

// Tries to fit `line_` to the table. Returns whether it reproduces all 256 results.
bool ByteTable::fit_line(const qops_tensor& x, const qops_tensor& out, double slope) {
  line_ = {{}, {}, FixedPoint::flip_of(x), FixedPoint::flip_of(out), -128, 127};
  // The intercept assumes a nudge of one half (128), so that nudges can correct in both directions.
  const double intercept = FixedPoint::zero_of(out) + 0.5 - slope * (FixedPoint::zero_of(x) + 0.5);
  if (!(slope > 0) || !line_.fixed.fit(slope, 0, intercept)) return false;
  const auto as_int8 = [flip = line_.flip_out](uint8_t y) { return int8_t(y ^ flip); };
  uint8_t got[256];
  const auto evaluate = [&] { apply_line(256, kEveryByte.data(), got); };

  // Clamp only at an end where the line disagrees with the table, since clamping takes extra time.
  std::fill_n(line_.nudges, 16, 128);
  evaluate();
  const int least = 0x80 ^ line_.flip_in, most = 0x7f ^ line_.flip_in;
  if (got[least] != results_[least]) line_.low = as_int8(results_[least]);
  if (got[most] != results_[most]) line_.high = as_int8(results_[most]);

  // Bisect for the largest nudges with which no result is too high.
  std::fill_n(line_.nudges, 16, 0);
  for (int bit = 128; bit; bit /= 2) {
    store(line_.nudges, load<Part>(line_.nudges) | uint8_t(bit));
    evaluate();
    Part too_high{};
    for (int i = 0; i < 256; i += 16) {
      const uint8_t to_unsigned = sign_flip(out);
      too_high |=
          Part((load<Part>(got + i) ^ to_unsigned) > (load<Part>(results_ + i) ^ to_unsigned));
    }
    store(line_.nudges, load<Part>(line_.nudges) ^ (too_high & uint8_t(bit)));
  }
  evaluate();
  return std::memcmp(got, results_, 256) == 0;
}

#else

bool ByteTable::fit_line(const qops_tensor&, const qops_tensor&, double) { return false; }
void ByteTable::apply_line(int64_t, const uint8_t*, uint8_t*) const {}

#endif

void ByteTable::assign(const uint8_t (&results)[256], const qops_tensor& x, const qops_tensor& out,
                       double slope) {
  std::memcpy(results_, results, sizeof results_);
  is_identity_ = std::memcmp(results, kEveryByte.data(), 256) == 0;
  is_line_ = !is_identity_ && fit_line(x, out, slope);
}

void ByteTable::operator()(int64_t count, const uint8_t* source, uint8_t* target) const {
  is_line_ ? apply_line(count, source, target) : apply_table(count, source, target);
}

}  // namespace qops::QOPS_ISA
