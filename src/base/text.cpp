#define FMT_HEADER_ONLY
#include "base/text.hpp"

#include <fmt/format.h>

#include <charconv>

namespace verbena {

std::string vtext(fmt::string_view format, fmt::format_args arguments) {
  return fmt::vformat(format, arguments);
}

std::string_view trimmed(std::string_view value) {
  constexpr std::string_view kSpaces = " \t\r\n";
  value.remove_prefix(std::min(value.find_first_not_of(kSpaces), value.size()));
  return value.substr(0, value.find_last_not_of(kSpaces) + 1);
}

std::string lower_case(std::string_view value) {
  std::string lower{value};
  for (char& letter : lower)
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

std::vector<std::string> split_list(std::string_view list, std::string_view separators) {
  std::vector<std::string> items;
  for (std::size_t start = 0; start < list.size();) {
    const std::size_t end = std::min(list.find_first_of(separators, start), list.size());
    if (const auto item = trimmed(list.substr(start, end - start)); !item.empty())
      items.emplace_back(item);
    start = end + 1;
  }
  return items;
}

std::string alternatives(std::span<const std::string_view> names) {
  std::string list;
  for (const std::string_view& name : names)
    append_listed(list, name, &name == &names.back() ? " or " : ", ");
  return list;
}

std::optional<std::uint64_t> parse_number(std::string_view word) {
  const bool is_hex = word.starts_with("0x") || word.starts_with("0X");
  std::uint64_t number = 0;
  const auto [end, error] =
      std::from_chars(word.begin() + (is_hex ? 2 : 0), word.end(), number, is_hex ? 16 : 10);
  return error == std::errc{} && end == word.end() ? std::optional{number} : std::nullopt;
}

}  // namespace verbena
