#include "blob.h"

#include "error.h"

namespace qops {
namespace {

struct Reader {
  const uint8_t* take(uint64_t count) {
    require(count <= size - position, "the blob is truncated");
    return bytes + (position += count) - count;
  }

  Item item(int depth) {
    Item item{Item::Tag(*take(1))};
    require(item.tag <= Item::kList && depth <= 3, "the blob holds an unknown item");
    if (item) std::memcpy(item.tag == Item::kReal ? (void*)&item.real : &item.integer, take(8), 8);
    const auto length = uint64_t(item.integer);
    if (item.tag == Item::kText)
      item.text.assign(reinterpret_cast<const char*>(take(length)), length);
    while (item.tag == Item::kList && item.items.size() < length) {
      item.items.push_back(this->item(depth + 1));
    }
    return item;
  }

  const uint8_t* bytes;
  size_t size, position = 0;
};

}  // namespace

Contents read_blob(const uint8_t* bytes, size_t size) {
  // Check the version before the length and checksum, so that a newer blob is reported as newer,
  // and not as corrupted, even if its layout has changed.
  Reader read{bytes, size};
  Header header;
  std::memcpy(header.magic, read.take(4), 4);
  std::memcpy(&header.version, read.take(4), 4);
  require(!std::memcmp(header.magic, Header().magic, 4) && header.version, "the blob is not ours");
  if (header.version > Header().version) {
    fail(QOPS_NEWER_BLOB, "the blob has a newer version; update the qops runtime");
  }
  std::memcpy(&header.checksum, read.take(4), 4);
  std::memcpy(&header.length, read.take(4), 4);
  require(size >= header.length, "the blob is truncated");
  require(size == header.length && header.checksum == checksum(bytes, size),
          "the blob is corrupted");
  require(reinterpret_cast<uintptr_t>(bytes) % 8 == 0, "the blob is misaligned");
  if (header.version == 1) return {read_version_1(bytes, size), bytes, size};

  Item nodes = read.item(0);
  require(nodes.tag == Item::kList, "the blob holds no nodes");
  read.take(-read.position % 16);
  return {std::move(nodes.items), bytes + read.position, size - read.position};
}

}  // namespace qops
