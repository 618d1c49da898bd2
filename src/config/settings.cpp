#include "config/settings.hpp"

#include <algorithm>
#include <cstdlib>

namespace verbena {
namespace {

constexpr std::size_t kMaxNameSize = 63;
constexpr std::string_view kSpaces = " \t\r\n";

std::string_view trimmed(std::string_view value) {
  value.remove_prefix(std::min(value.find_first_not_of(kSpaces), value.size()));
  return value.substr(0, value.find_last_not_of(kSpaces) + 1);
}

std::string lower_case(std::string_view value) {
  std::string lower{value};
  for (char& letter : lower)
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items;
  for (std::size_t start = 0; start < list.size();) {
    const std::size_t end = std::min(list.find(',', start), list.size());
    if (const auto item = trimmed(list.substr(start, end - start)); !item.empty())
      items.emplace_back(item);
    start = end + 1;
  }
  return items;
}

std::string join_list(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) append_listed(list, item, ",");
  return list;
}

/// Names become parts of paths and socket addresses.
Result<> check_name(std::string_view option, std::string_view name) {
  constexpr std::string_view kAllowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  if (name.size() <= kMaxNameSize && name.find_first_not_of(kAllowed) == std::string_view::npos &&
      !name.starts_with('.')) {
    return {};
  }
  return refuse(EINVAL, "{} \"{}\": a name has up to {} letters, digits, '_', '-' and inner dots",
                option, name, kMaxNameSize);
}

Result<> parse_switch(std::string_view variable, std::string_view value, bool& is_on) {
  const std::string word = lower_case(value);
  is_on = word == "1" || word == "true" || word == "yes" || word == "on";
  if (is_on || word.empty() || word == "0" || word == "false" || word == "no" || word == "off")
    return {};
  return refuse(EINVAL, "{} is \"{}\"; use 1 or 0", variable, value);
}

Result<> parse_link(std::string_view value, LinkKind& link) {
  const std::string word = lower_case(value);
  link = word == "ib" ? LinkKind::ib : LinkKind::roce;
  if (word.empty() || word == "roce" || word == "ib") return {};
  return refuse(EINVAL, "--link \"{}\": choose roce or ib", value);
}

}  // namespace

Settings::Variables Settings::to_variables() const {
  return {{"VERBENA_NETDEV", join_list(netdevs)},
          {"VERBENA_DEVICE", join_list(devices)},
          {"VERBENA_LINK", link == LinkKind::ib ? "ib" : ""},
          {"VERBENA_FABRIC", fabric == Settings{}.fabric ? "" : fabric},
          {"VERBENA_WIRE", wire ? "1" : ""},
          {"VERBENA_QUIET", quiet ? "1" : ""},
          {"VERBENA_EXPECT_TRAFFIC", expect_traffic ? "1" : ""}};
}

Result<Settings> Settings::from_variables(const Variables& variables) {
  const auto value = [&](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? std::string_view{} : trimmed(found->second);
  };
  Settings settings{.netdevs = split_list(value("VERBENA_NETDEV")),
                    .devices = split_list(value("VERBENA_DEVICE"))};
  if (!value("VERBENA_FABRIC").empty()) settings.fabric = value("VERBENA_FABRIC");
  VERBENA_CHECK(check_name("--fabric", settings.fabric));
  for (const std::string& device : settings.devices) VERBENA_CHECK(check_name("--device", device));
  VERBENA_CHECK(parse_link(value("VERBENA_LINK"), settings.link));
  for (const auto& [name, field] : {std::pair{"VERBENA_WIRE", &settings.wire},
                                    {"VERBENA_QUIET", &settings.quiet},
                                    {"VERBENA_EXPECT_TRAFFIC", &settings.expect_traffic}}) {
    VERBENA_CHECK(parse_switch(name, value(name), *field));
  }
  return settings;
}

Settings::Variables Settings::environment() {
  Variables variables = Settings{}.to_variables();
  for (auto& [name, value] : variables) {
    if (const char* const set = std::getenv(name.c_str())) value = set;
  }
  return variables;
}

}  // namespace verbena
