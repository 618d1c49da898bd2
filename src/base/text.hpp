#pragma once

#include <fmt/core.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace verbena {

[[gnu::noinline]] std::string vtext(fmt::string_view format, fmt::format_args arguments);

/// fmt::format, with the formatter compiled once and not in every file.
template <class... Args>
[[gnu::noinline]] std::string text(fmt::format_string<Args...> format, Args&&... arguments) {
  return vtext(format, fmt::make_format_args(arguments...));
}

/// "1 byte", "2 bytes".
[[gnu::noinline]] inline std::string counted(std::uint64_t count, std::string_view noun) {
  return text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// Appends an item to a list such as "a, b, c".
inline void append_listed(std::string& list, std::string_view item,
                          std::string_view separator = ", ") {
  if (!list.empty()) list += separator;
  list += item;
}

/// "a, b or c".
std::string alternatives(std::span<const std::string_view> names);

std::string_view trimmed(std::string_view value);
std::string lower_case(std::string_view value);
/// The items of a list, trimmed, without the empty ones.
std::vector<std::string> split_list(std::string_view list, std::string_view separators = ",");

/// A decimal number, or a hexadecimal one after 0x.
std::optional<std::uint64_t> parse_number(std::string_view word);

}  // namespace verbena
