#include "workspace.h"

#include <algorithm>
#include <utility>

#include "scratch.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(first, size) void()
#define ASAN_UNPOISON_MEMORY_REGION(first, size) void()
#endif

namespace qops {
namespace {

// The least size of a scratch block. Kernels use some hundreds of kilobytes, and more only for huge
// rows or filters.
constexpr size_t kBlockBytes = 16 << 20;

thread_local Stack* current_stack;

Stack& stack() { return current_stack ? *current_stack : Workspace::of_this_thread().stacks[0]; }

void add_block(Stack& stack, size_t bytes) {
  [[maybe_unused]] const Memory& added = stack.blocks.emplace_back(std::max(bytes, kBlockBytes));
  ASAN_POISON_MEMORY_REGION(added.data(), added.size());
}

}  // namespace

Stack::Stack() { add_block(*this, 0); }

Workspace& Workspace::of_this_thread() {
  thread_local Workspace workspace;
  return workspace;
}

void Workspace::reserve(int64_t arena_bytes, int32_t threads) {
  if (arena.size() < size_t(arena_bytes)) {
    arena = Memory();  // Free the old arena first, so that both are never held at once.
    arena = Memory(arena_bytes);
  }
  while (stacks.size() < size_t(threads)) stacks.emplace_back();
}

UsingStack::UsingStack(Stack& stack) : before_(std::exchange(current_stack, &stack)) {}
UsingStack::~UsingStack() { current_stack = before_; }

void* take_scratch(size_t bytes) {
  Stack& own = stack();
  // Round up to cache lines, and add a gap in which AddressSanitizer can catch an overrun.
  const size_t room = (bytes + 127) / 64 * 64;
  while (own.used + room > own.blocks[own.block].size()) {
    if (own.block + 1 == own.blocks.size()) add_block(own, 2 * room);
    ++own.block, own.used = 0;
  }
  uint8_t* const first = own.blocks[own.block].data() + std::exchange(own.used, own.used + room);
  ASAN_UNPOISON_MEMORY_REGION(first, room - 64);
  return first;
}

ScratchScope::ScratchScope() {
  const Stack& own = stack();
  block_ = own.block, used_ = own.used;
}

ScratchScope::~ScratchScope() {
  Stack& own = stack();
  if (own.block == block_) {
    ASAN_POISON_MEMORY_REGION(own.blocks[block_].data() + used_, own.used - used_);
  }
  own.block = block_, own.used = used_;
}

}  // namespace qops
