#pragma once

#include <fmt/core.h>

#include <string>

namespace verbena {

std::string vtext(fmt::string_view format, fmt::format_args arguments);

/// fmt::format, with the formatter compiled once and not in every file.
template <class... Args>
std::string text(fmt::format_string<Args...> format, Args&&... arguments) {
  return vtext(format, fmt::make_format_args(arguments...));
}

/// "1 byte", "2 bytes".
inline std::string counted(std::uint64_t count, std::string_view noun) {
  return text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// Appends an item to a list such as "a, b, c".
inline void append_listed(std::string& list, std::string_view item,
                          std::string_view separator = ", ") {
  if (!list.empty()) list += separator;
  list += item;
}

}  // namespace verbena
