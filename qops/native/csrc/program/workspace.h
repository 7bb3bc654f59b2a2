// The memory that a run works in. Each calling thread has one, for all of its programs.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

namespace qops {

// Aligned to a cache line. Its pages cost nothing until they are touched.
class Memory {
 public:
  explicit Memory(size_t size = 0)
      : lines_(size ? new Line[size / 64 + 1] : nullptr), size_(size) {}

  uint8_t* data() const { return reinterpret_cast<uint8_t*>(lines_.get()); }
  size_t size() const { return size_; }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t size_;
};

// One thread's scratch. A kernel that outgrows it adds a block, which stays.
struct alignas(64) Stack {
  Stack();

  std::vector<Memory> blocks;
  size_t block = 0, used = 0;
};

struct Workspace {
  static Workspace& of_this_thread();

  void reserve(int64_t arena_bytes, int32_t threads);

  Memory arena;
  std::deque<Stack> stacks{1};  // For each task of the pool.
  bool is_in_use = false;
};

// Has this thread take its scratch from `stack` for a while.
class UsingStack {
 public:
  explicit UsingStack(Stack& stack);
  ~UsingStack();

 private:
  Stack* before_;
};

}  // namespace qops
