// The memory planner: intermediate buffers whose lifetimes do not overlap share bytes of one arena.
#include <algorithm>

#include "plan.h"

namespace qops {

void find_lifetimes(Plan& plan) {
  for (Buffer& buffer : plan.buffers) buffer.first = buffer.last = -1;
  for (int64_t i = 0; i < int64_t(plan.steps.size()); ++i) {
    for_each_place(plan.steps[i].args, plan.steps[i].directions.data(), [&](const auto& used) {
      if (used.place.buffer < 0) return;
      Buffer& buffer = plan.buffers[used.place.buffer];
      if (buffer.first < 0) buffer.first = i;
      buffer.last = i;
    });
  }
}

// Places buffers greedily, largest first, each at the lowest offset that is free for its lifetime.
void lay_out_arena(Plan& plan) {
  std::vector<Buffer*> waiting, placed;
  for (Buffer& buffer : plan.buffers) {
    if (buffer.kind == Buffer::kArena && buffer.first >= 0) waiting.push_back(&buffer);
  }
  std::stable_sort(waiting.begin(), waiting.end(),
                   [](auto* a, auto* b) { return a->bytes > b->bytes; });
  for (Buffer* buffer : waiting) {
    int64_t& offset = buffer->index = 0;
    for (const Buffer* other : placed) {
      if (other->last < buffer->first || buffer->last < other->first) continue;
      if (offset + buffer->bytes <= other->index) break;
      offset = std::max(offset, (other->index + other->bytes + 63) / 64 * 64);
    }
    const auto is_above = [&](const Buffer* other) { return other->index > offset; };
    placed.insert(std::find_if(placed.begin(), placed.end(), is_above), buffer);
    plan.arena_bytes = std::max(plan.arena_bytes, offset + buffer->bytes);
    // Stop before overflow. The caller rejects this size.
    if (plan.arena_bytes > int64_t{1} << 60) return;
  }
}

}  // namespace qops
