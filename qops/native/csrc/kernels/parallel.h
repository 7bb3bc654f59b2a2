// Splitting a loop over the caller's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "tensor.h"

namespace qops::QOPS_ISA {

// Calls `body(begin, end)` on ranges that cover 0..count. Ranges hold at least `grain` items, so
// work too small to repay waking the pool runs on the calling thread.
template <typename Body>
void parallel_for(const qops_context& context, int64_t count, int64_t grain, const Body& body) {
  grain = std::max<int64_t>(grain, 1);
  if (context.threads <= 1 || count < 2 * grain) return body(int64_t{0}, count);

  // Several ranges a thread, so that one that is held up does not hold up the rest.
  struct Job {
    const Body& body;
    const int64_t count, step;
    std::atomic<int64_t> next{0};
    std::atomic<bool> out_of_memory{false};
  } job{body, count, std::max(grain, ceil_div(count, 4 * int64_t{context.threads}))};

  const auto work = [](void* argument) {
    Job& job = *static_cast<Job*>(argument);
    try {
      for (int64_t begin; (begin = job.next.fetch_add(job.step)) < job.count;) {
        job.body(begin, std::min(begin + job.step, job.count));
      }
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  // Always the whole pool: OpenMP ends and restarts threads when the team's size changes.
  context.pool(work, &job, unsigned(context.threads), 0);
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace qops::QOPS_ISA
