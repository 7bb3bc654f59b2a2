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

// Of the blob, when a program is created.
template <typename... Words>
void require(bool condition, const Words&... words) {
  if (!condition) fail(QOPS_BAD_BLOB, words...);
}

// Of the inputs, when it is reshaped.
template <typename... Words>
void expect(bool condition, const Words&... words) {
  if (!condition) fail(QOPS_BAD_ARGUMENT, words...);
}

}  // namespace qops
