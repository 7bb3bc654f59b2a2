// Reads a blob: a serialized program. docs/programs.md defines the format, and qops/native/blob.py
// writes it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace qops {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// A blob of any version starts with this header.
struct Header {
  char magic[4] = {'Q', 'O', 'P', 'S'};
  uint32_t version = 2;
  uint32_t checksum = 0;  // CRC-32 of all that follows it.
  uint32_t length = 0;
};

// One tagged element of a blob. A node is a list of items, and `kValue` refers to a node's result.
struct Item {
  enum Tag : uint8_t { kNone, kInteger, kReal, kText, kValue, kList };

  explicit operator bool() const { return tag != kNone; }
  const Item& operator[](size_t i) const { return items[i]; }

  Tag tag = kNone;
  int64_t integer = 0;  // Also holds a value's index, or the length of a text or list.
  double real = 0;
  std::string text = {};
  std::vector<Item> items = {};
};

// The CRC-32 of a blob, from its header's `length` field to its end.
inline uint32_t checksum(const uint8_t* bytes, size_t length) {
  // Slicing-by-8: table `k` holds the CRC of a byte followed by `k` zero bytes, so that the loop
  // can consume eight bytes at once.
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      for (uint32_t crc = byte, bit = 0; bit < 64; ++bit) {
        tables[bit / 8][byte] = crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
      }
    }
    return tables;
  }();
  uint32_t crc = ~0u;
  size_t i = offsetof(Header, length);
  for (uint64_t word; i + 8 <= length; i += 8) {
    std::memcpy(&word, bytes + i, 8);
    word ^= crc, crc = 0;
    for (int k = 0; k < 8; ++k) crc ^= kTables[7 - k][word >> 8 * k & 0xff];
  }
  for (; i < length; ++i) crc = crc >> 8 ^ kTables[0][(crc ^ bytes[i]) & 0xff];
  return ~crc;
}

// Sets the length and the checksum in the header that `blob` starts with.
inline void seal(uint8_t* blob, size_t size) {
  const auto length = uint32_t(size);
  std::memcpy(blob + offsetof(Header, length), &length, 4);
  const uint32_t crc = checksum(blob, size);
  std::memcpy(blob + offsetof(Header, checksum), &crc, 4);
}

// The nodes of a blob of any version, and the bytes that hold its constants.
struct Contents {
  std::vector<Item> nodes;
  const uint8_t* data;
  size_t data_size;
};

Contents read_blob(const uint8_t* bytes, size_t size);
std::vector<Item> read_version_1(const uint8_t* bytes, size_t size);

}  // namespace qops
