#include "team.h"

#include <atomic>
#include <exception>
#include <thread>

#include "workspace.h"

namespace qops {
namespace {

template <typename Condition>
void wait_until(const Condition& is_met) {
  for (int spins = 0; !is_met(); ++spins) {
    // Yield after a while: with more threads than cores, the awaited thread may need this core.
    if (spins >= 2000) std::this_thread::yield(), spins = 1999;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

// Calls `task(member)` for each of the pool's tasks, each with its own scratch stack.
template <typename Task>
void run_on_pool(const Context& context, const Task& task) {
  struct Job {
    const Task& task;
    Workspace& workspace;
  } job{task, Workspace::of_this_thread()};
  job.workspace.reserve(0, context.threads);
  const auto start = [](void* argument, int32_t member) {
    const Job& job = *static_cast<Job*>(argument);
    const UsingStack own(job.workspace.stacks[member]);
    job.task(member);
  };
  context.pool(start, &job, context.threads);
}

}  // namespace

// A leader and its spinning helpers. Each call of `share` is a round, which helpers may join until
// the leader has returned from the work. The leader then waits only for those that joined.
class Team {
 public:
  void share(void (*work)(void*, int32_t), void* argument) {
    work_ = work, argument_ = argument;
    state_.store(++round_ * kRound | kOpen, std::memory_order_release);
    work(argument, 0);
    state_.fetch_and(~kOpen, std::memory_order_relaxed);
    wait_until([&] { return state_.load(std::memory_order_acquire) == round_ * kRound; });
  }

  void help(int32_t member) {
    for (uint64_t last = 0, state;;) {
      wait_until([&] {
        state = state_.load(std::memory_order_relaxed);
        return state == kOver || (state & kOpen && state / kRound != last);
      });
      if (state == kOver) return;
      if (!state_.compare_exchange_weak(state, state + 1, std::memory_order_acquire)) continue;
      work_(argument_, member);
      last = state / kRound;
      state_.fetch_sub(1, std::memory_order_release);
    }
  }

  void disband() { state_.store(kOver, std::memory_order_relaxed); }

 private:
  // `state_` packs, from high bits to low: the round's number, whether the round may still be
  // joined, and the number of helpers in it. `kOver` tells the helpers to return.
  static constexpr uint64_t kOpen = 1 << 20, kRound = 2 * kOpen, kOver = ~uint64_t{0};

  alignas(64) std::atomic<uint64_t> state_{0};
  void (*work_)(void*, int32_t) = nullptr;
  void* argument_ = nullptr;
  uint64_t round_ = 0;
};

void share(const Context& context, void (*work)(void*, int32_t), void* argument) {
  if (context.team) return context.team->share(work, argument);
  run_on_pool(context, [=](int32_t member) { work(argument, member); });
}

void with_team(Context context, const std::function<void(const Context&)>& lead) {
  Team team;
  context.team = &team;
  std::exception_ptr failure;
  run_on_pool(context, [&](int32_t member) {
    if (member) return team.help(member);
    try {
      lead(context);
    } catch (...) {
      failure = std::current_exception();
    }
    team.disband();
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace qops
