// One lock for all the brief look-ups of a library.
#pragma once

#ifndef _WIN32
#include <pthread.h>
#endif

#include <mutex>

namespace qops {

// There is only one, so that a fork can wait for it: a child would inherit a held lock for ever.
class Lock {
 public:
  Lock() { mutex_.lock(); }
  ~Lock() { mutex_.unlock(); }
  Lock(const Lock&) = delete;

 private:
  static inline std::mutex mutex_;
#ifndef _WIN32
  [[maybe_unused]] static inline const int fork_handlers_ =
      pthread_atfork([] { mutex_.lock(); }, [] { mutex_.unlock(); }, [] { mutex_.unlock(); });
#endif
};

}  // namespace qops
