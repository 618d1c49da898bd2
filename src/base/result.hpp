#pragma once

#include <tl/expected.hpp>

#include <cerrno>
#include <string>

#include "base/text.hpp"

namespace verbena {

/// An errno value for the program, and a sentence for the person: the cause, then the mend.
struct Error {
  int code;
  std::string reason;
};

template <class T = void>
using Result = tl::expected<T, Error>;

template <class... Args>
[[gnu::cold, gnu::noinline]] tl::unexpected<Error> refuse(int code,
                                                          fmt::format_string<Args...> format,
                                                          Args&&... arguments) {
  return tl::unexpected{Error{code, vtext(format, fmt::make_format_args(arguments...))}};
}

}  // namespace verbena

/// Returns from the calling function if `result` holds an error.
#define VERBENA_CHECK(result)                             \
  do {                                                    \
    if (auto&& checked = (result); !checked) [[unlikely]] \
      return tl::unexpected{std::move(checked.error())};  \
  } while (false)

/// Declares `name` as the value of a result, or returns its error from the calling function.
#define VERBENA_TRY(name, result)  \
  auto name##_or_error = (result); \
  VERBENA_CHECK(name##_or_error);  \
  auto& name = *name##_or_error  // NOLINT(bugprone-macro-parentheses): it is a name.
