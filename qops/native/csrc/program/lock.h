// A scoped lock on the one mutex that guards all of a shared library's cache look-ups.
#pragma once

#ifndef _WIN32
#include <pthread.h>
#endif

#include <mutex>

namespace qops {

// A single mutex lets `fork` acquire it first. Otherwise a child process could inherit it locked by
// a thread that no longer exists.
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
