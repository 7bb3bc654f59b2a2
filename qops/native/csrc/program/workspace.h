// The memory that a run works in: an arena for intermediate values, and scratch for the kernels.
// Each calling thread has one workspace, which all programs that it runs share.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

namespace qops {

// An uninitialized allocation, aligned to a cache line. Its pages cost nothing until touched.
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

// One thread's scratch memory, as a bump allocator. If a kernel outgrows it, a block is added and
// kept for later runs.
struct alignas(64) Stack {
  Stack();

  std::vector<Memory> blocks;
  size_t block = 0, used = 0;
};

struct Workspace {
  static Workspace& of_this_thread();

  void reserve(int64_t arena_bytes, int32_t threads);

  Memory arena;
  std::deque<Stack> stacks{1};  // One for each task of the thread pool.
  bool is_in_use = false;
};

// While this object lives, the current thread takes its scratch memory from `stack`.
class UsingStack {
 public:
  explicit UsingStack(Stack& stack);
  ~UsingStack();

 private:
  Stack* before_;
};

}  // namespace qops
