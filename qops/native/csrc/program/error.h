// Inside the library a failure is an exception, which the C interface turns into a status.
#pragma once

#include <string>
#include <string_view>

#include "qops.h"

namespace qops {

struct Error {
  qops_status status;
  std::string message;
};

template <typename... Words>
[[noreturn]] void fail(qops_status status, const Words&... words) {
  std::string message;
  (message.append(std::string_view(words)), ...);
  throw Error{status, message};
}

// Checks the blob while a program is created, and fails with QOPS_BAD_BLOB.
template <typename... Words>
void require(bool condition, const Words&... words) {
  if (!condition) fail(QOPS_BAD_BLOB, words...);
}

// Checks a call against the program during reshape or run, and fails with QOPS_BAD_ARGUMENT.
template <typename... Words>
void expect(bool condition, const Words&... words) {
  if (!condition) fail(QOPS_BAD_ARGUMENT, words...);
}

}  // namespace qops
