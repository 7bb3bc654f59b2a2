// Splitting a loop over the caller's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "scratch.h"
#include "tensor.h"

namespace qops::QOPS_ISA {

// One thread's view of a work-stealing loop, which has one share of the items for each thread. A
// thread starts on the same share of every loop, because its cache is likely to hold its results
// from the loop before. Then it steals from the other shares, so that no thread holds up the rest.
class Ranges {
 public:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Ranges(Share* shares, int count, int own, int64_t step)
      : shares_(shares), count_(count), left_(count), current_(own), step_(step) {}

  // Claims the next range as `begin..end`. Returns false if no work is left.
  bool take() {
    for (; left_; --left_, current_ = (current_ + 1) % count_) {
      Share& share = shares_[current_];
      if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
      begin = share.next.fetch_add(step_, std::memory_order_relaxed);
      end = std::min(begin + step_, share.end);
      if (begin < end) return true;
    }
    return false;
  }

  // Claims the next single item. Returns -1 if no work is left.
  int64_t next() { return begin < end || take() ? begin++ : -1; }

  int64_t begin = 0, end = 0;

 private:
  Share* shares_;
  int count_, left_, current_;
  int64_t step_;
};

// Calls `worker(ranges)` on each thread, and the ranges cover 0..count in steps of `step`. A count
// below twice `grain` does not repay waking the pool, and runs on the calling thread.
template <typename Worker>
void run_workers(const Context& context, int64_t count, int64_t grain, int64_t step,
                 const Worker& worker) {
  constexpr int kMostShares = 64;
  const bool alone = context.threads <= 1 || count < 2 * std::max<int64_t>(grain, 1);
  Ranges::Share shares[kMostShares];
  struct Job {
    const Worker& worker;
    Ranges::Share* shares;
    int count;
    int64_t step;
    std::atomic<bool> out_of_memory{false};
  } job{worker, shares, alone ? 1 : std::min(context.threads, kMostShares), alone ? count : step};
  for (int i = 0; i < job.count; ++i) {
    shares[i].next.store(count * i / job.count, std::memory_order_relaxed);
    shares[i].end = count * (i + 1) / job.count;
  }

  const auto work = [](void* argument, int32_t member) {
    Job& job = *static_cast<Job*>(argument);
    try {
      const ScratchScope scope;
      job.worker(Ranges(job.shares, job.count, member % job.count, job.step));
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  alone ? work(&job, 0) : share(context, work, &job);
  if (job.out_of_memory) throw std::bad_alloc();
}

// Calls `worker(ranges)` once on each thread. This suits workers that keep state from one item to
// the next, and take their items with `Ranges::next`.
template <typename Worker>
void parallel_tasks(const Context& context, int64_t count, int64_t grain, const Worker& worker) {
  run_workers(context, count, grain, std::max<int64_t>(grain, 1), worker);
}

// Calls `body(begin, end)` on a few ranges for each thread, which cover 0..count.
template <typename Body>
void parallel_for(const Context& context, int64_t count, int64_t grain, const Body& body) {
  const int64_t step = std::max(grain, ceil_div(count, 4 * int64_t{std::max(context.threads, 1)}));
  run_workers(context, count, grain, step, [&](Ranges ranges) {
    while (ranges.take()) {
      const ScratchScope scope;
      body(ranges.begin, ranges.end);
    }
  });
}

}  // namespace qops::QOPS_ISA
