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

bool ByteTable::fit_line(uint8_t, double) { return false; }

// Without VBMI the widest look-up is of 64 words, so a word holds the results for x and x + 128.
void ByteTable::operator()(int64_t count, const uint8_t* source, uint8_t* target) const {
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

// Here x is the code plus 128 or, for uint8, the code. Its bit takes up eager's rounding errors.
bool ByteTable::fit_line(uint8_t flip, double slope) {
  if (!(slope > 0 && slope < 256)) return false;
  const auto result = [&](int x) { return results_[x ^ flip]; };
  int first = 0, last = 255;
  while (first < last && result(first) == result(0)) ++first;
  while (last > first && result(last) == result(255)) --last;
  line_ = {{}, {}, {}, flip, uint8_t(first), uint8_t(last), result(0), result(255)};
  for (int i = 0; i < 16; ++i) line_.low[i] = uint8_t(int(slope * i + 1e-3));
  const auto rest = [&](int x) { return uint8_t(result(x) - line_.low[x % 16]); };
  for (int x = first; x <= last; ++x) {
    uint8_t& high = line_.high[x / 16];
    if (x == first || x % 16 == 0 || uint8_t(high - rest(x)) == 1) high = rest(x);
  }
  for (int x = first; x <= last; ++x) {
    const uint8_t bit = rest(x) - line_.high[x / 16];
    if (bit > 1) return false;
    line_.bits[x / 128][x % 16] |= bit << (x / 16 % 8);
  }
  return true;
}

void ByteTable::operator()(int64_t count, const uint8_t* source, uint8_t* target) const {
  using Signed = int8_t __attribute__((vector_size(kVectorBytes)));
  const auto row = [](const uint8_t* bytes) {
    return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(bytes)));
  };
  // Indexed by the low four bits, and zero where the top bit is set.
  const auto pick = [](Bytes row, Bytes x) { return Bytes(QOPS_X86(shuffle_epi8, row, x)); };
  const auto select = [](auto top_bit, Bytes set, Bytes clear) {
    return Bytes(_mm256_blendv_epi8(__m256i(clear), __m256i(set), __m256i(top_bit)));
  };
  if (is_line_) {
    static constexpr uint8_t kBits[] = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    const Bytes high = row(line_.high), low = row(line_.low), masks = row(kBits);
    const Bytes bits[] = {row(line_.bits[0]), row(line_.bits[1])};
    const Bytes flip = Bytes{} + line_.flip;
    const Bytes before = Bytes{} + line_.before, after = Bytes{} + line_.after;
    const Signed first = Signed{} + int8_t(line_.first - 128);
    const Signed last = Signed{} + int8_t(line_.last - 128);
    return apply(count, source, target, [=](Bytes stored) {
      const Bytes x = stored ^ flip, centred = x ^ 0x80, upper = Bytes(Words(x) >> 4) & 15;
      const Bytes mask = pick(masks, upper);
      const Bytes minus_bit = Bytes(((pick(bits[0], x) | pick(bits[1], centred)) & mask) == mask);
      const Bytes y = pick(high, upper) + pick(low, x & 15) - minus_bit;
      return select(Signed(centred) > last, after, select(first > Signed(centred), before, y));
    });
  }
  Bytes rows[16];
  for (int i = 0; i < 16; ++i) rows[i] = row(results_ + 16 * i);
  apply(count, source, target, [&](Bytes x) {
    const auto one = [&](int i) { return pick(rows[i], x) | pick(rows[i + 8], x ^ 0x80); };
    const auto two = [&](int i) { return select(Words(x) << 3, one(i + 1), one(i)); };
    const auto four = [&](int i) { return select(Words(x) << 2, two(i + 2), two(i)); };
    return select(Words(x) << 1, four(4), four(0));
  });
}

#else

bool ByteTable::fit_line(uint8_t, double) { return false; }

void ByteTable::operator()(int64_t count, const uint8_t* source, uint8_t* target) const {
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

void ByteTable::assign(const uint8_t (&results)[256], uint8_t flip, double slope) {
  std::memcpy(results_, results, sizeof results_);
  uint8_t changed = 0;
  for (int x = 0; x < 256; ++x) changed |= results[x] ^ x;
  is_identity_ = !changed;
  is_line_ = fit_line(flip, slope);
}

}  // namespace qops::QOPS_ISA
