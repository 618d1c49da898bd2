#include "lab/faults/rule.hpp"

#include <charconv>

#include "lab/faults/vocabulary.hpp"
#include "protocol/verbs/names.hpp"

namespace verbena::faults {
namespace {

using Names = std::span<const std::string_view>;

/// In the order of Action, and then one more word for Action::plug.
constexpr auto kActions = std::to_array<std::string_view>(
    {"drop", "duplicate", "reorder", "corrupt", "ecn", "delay", "rnr", "error", "fatal", "fail",
     "port", "plug", "address", "unplug"});
constexpr auto kFilters = std::to_array<std::string_view>(
    {"device", "direction", "opcode", "qp", "nth", "chance", "errno"});
constexpr auto kDirections = std::to_array<std::string_view>({"out", "in", "both"});
constexpr auto kVictims = std::to_array<std::string_view>({"qp", "cq", "device"});
constexpr auto kPortStates = std::to_array<std::string_view>({"down", "up"});
constexpr auto kUnits = std::to_array<std::string_view>({"us", "ms", "s"});
constexpr Duration kLongestDelay = 60s;

std::vector<std::string_view> filters_of(Action action) {
  if (action == Action::fail) return {"nth", "chance", "errno"};
  if (action >= Action::port) return {"device"};
  if (action == Action::rnr || action == Action::fatal)
    return {"device", "opcode", "qp", "nth", "chance"};
  return {"device", "direction", "opcode", "qp", "nth", "chance"};
}

/// A name, or a name and a value.
struct Word {
  explicit Word(std::string_view whole)
      : name{lower_case(whole.substr(0, whole.find('=')))},
        as_typed{whole.substr(std::min(name.size() + 1, whole.size()))},
        value{lower_case(as_typed)} {}

  auto mistake(std::string_view advice) const {
    return refuse(EINVAL, "fault \"{}\": {}", text(), advice);
  }
  std::string text() const {
    return value.empty() ? name : name + "=" + (name == "device" ? as_typed : value);
  }

  template <class Choice>
  Result<> choose(Names names, Choice& choice) const {
    const auto found = std::ranges::find(names, value);
    if (found == names.end()) return mistake("choose " + alternatives(names));
    choice = static_cast<Choice>(found - names.begin());
    return {};
  }

  /// A number, and what follows it.
  std::pair<double, std::string_view> quantity() const {
    double number = -1;
    const char* const end = std::from_chars(value.data(), value.data() + value.size(), number).ptr;
    return {number, std::string_view{value}.substr(static_cast<std::size_t>(end - value.data()))};
  }

  std::string name;
  std::string as_typed;
  std::string value;
};

/// Spaces part words, except around an equals sign and before a unit.
std::vector<Word> split_words(std::string_view written) {
  std::vector<std::string> joined;
  for (const std::string& piece : split_list(written, " \t\r\n,;")) {
    const bool is_unit = piece == "%" || std::ranges::count(kUnits, lower_case(piece)) > 0;
    if (joined.empty() || !(is_unit || piece.starts_with('=') || joined.back().ends_with('=')))
      joined.emplace_back();
    joined.back() += piece;
  }
  return {joined.begin(), joined.end()};
}

Result<> read_chance(const Word& word, Rule& rule) {
  const auto [percent, unit] = word.quantity();
  if (!(percent >= 0 && percent <= 100 && unit == "%"))
    return word.mistake("give a chance from 0% to 100%, such as 0.5%");
  rule.chance = percent / 100;
  return {};
}

Result<> read_delay(const Word& word, Rule& rule) {
  const auto [number, unit] = word.quantity();
  const std::chrono::duration<double> time = number * (unit == "us"   ? 1us
                                                       : unit == "ms" ? 1ms
                                                                      : 1s);
  if (std::ranges::count(kUnits, unit) == 0 ||
      !(number >= 0 && time.count() <= kLongestDelay / 1s)) {
    return word.mistake("give a time of up to 60s in us, ms or s, such as 2ms");
  }
  rule.delay = std::chrono::duration_cast<Duration>(time);
  return {};
}

/// With or without IBV_WC_, or as a number.
Result<> read_status(const Word& word, Rule& rule) {
  constexpr std::string_view kPrefix = "ibv_wc_";
  std::string choices;
  for (unsigned number = IBV_WC_LOC_LEN_ERR; number <= IBV_WC_GENERAL_ERR; ++number) {
    const std::string full = lower_case(name(static_cast<ibv_wc_status>(number)));
    if (!full.starts_with(kPrefix)) continue;
    append_listed(choices, full.substr(kPrefix.size()));
    if (word.value != full && word.value != full.substr(kPrefix.size()) &&
        parse_number(word.value) != number)
      continue;
    rule.status = static_cast<ibv_wc_status>(number);
    return {};
  }
  return word.mistake("choose one of " + choices);
}

Result<> read_errno(const Word& word, Rule& rule) {
  for (rule.error = 1; rule.error <= EHWPOISON; ++rule.error) {
    const char* const name = strerrorname_np(rule.error);
    if (name != nullptr && lower_case(name) == word.value) return {};
  }
  return word.mistake("give the name of an errno, such as ENOMEM, EINVAL or EIO");
}

Result<> read_action(const Word& word, Rule& rule) {
  std::size_t index = 0;
  switch (rule.action) {
    case Action::delay:
      return read_delay(word, rule);
    case Action::error:
      return word.value.empty() ? Result<>{} : read_status(word, rule);
    case Action::fatal:
      return word.choose(kVictims, rule.target);
    case Action::port:
      return word.choose(kPortStates, rule.is_on);
    case Action::fail:
      return word.choose(kVerbNames, index).map([&] { rule.verb = word.value; });
    case Action::plug:
      rule.is_on = word.name == "plug";
      return word.value.empty() ? Result<>{}
                                : word.mistake("it takes no value; name a device with device=NAME");
    case Action::address:
      rule.address = parse_address(word.value).value_or(Gid{});
      if (!rule.address.is_zero() && !rule.address.is_multicast()) return {};
      return word.mistake("give an IPv4 or IPv6 address, such as 127.0.0.9");
    default:
      return word.value.empty() ? Result<>{} : read_chance(word, rule);
  }
}

/// "3", "3-5", or "3-" for the third and all after it.
Result<> read_nth(const Word& word, Filter& filter) {
  const std::size_t dash = word.value.find('-');
  const std::string last = dash == std::string::npos ? word.value : word.value.substr(dash + 1);
  filter.first = parse_number(word.value.substr(0, dash)).value_or(0);
  filter.last = last.empty() ? UINT64_MAX : parse_number(last).value_or(0);
  if (filter.first >= 1 && filter.last >= filter.first) return {};
  return word.mistake("count from one, as in nth=3, nth=3-5 or nth=3-");
}

Result<> read_filter(const Word& word, Rule& rule) {
  const std::vector<std::string_view> allowed = filters_of(rule.action);
  if (std::ranges::count(allowed, word.name) == 0) {
    return word.mistake(
        text("{} takes only {}", rule.text.substr(0, rule.text.find(',')), alternatives(allowed)));
  }
  Filter& filter = rule.filter;
  std::size_t index = 0;
  if (word.name == "direction") return word.choose(kDirections, filter.direction);
  if (word.name == "opcode")
    return word.choose(kOpcodeNames, index).map([&] { filter.opcode = word.value; });
  if (word.name == "nth") return read_nth(word, filter);
  if (word.name == "chance") return read_chance(word, rule);
  if (word.name == "errno") return read_errno(word, rule);
  if (word.name == "device") {
    filter.device = word.as_typed;
    return word.value.empty() ? word.mistake("name one, such as verbena0") : Result<>{};
  }
  const std::uint64_t number = parse_number(word.value).value_or(0);
  if (number == 0 || number > kMax24Bits)
    return word.mistake("give a QP's number, or 1 for a process's first QP, 2 for its second...");
  filter.qp = static_cast<Qpn>(number);
  return {};
}

Result<> read_word(const Word& word, Rules& rules) {
  if (const auto* const action = std::ranges::find(kActions, word.name); action != kActions.end()) {
    if (rules.size() == kMaxRules)
      return word.mistake(text("there can be at most {} rules", kMaxRules));
    rules.push_back({.serial = static_cast<std::uint32_t>(rules.size()),
                     .text = word.text(),
                     .action = word.name == "unplug"
                                   ? Action::plug
                                   : static_cast<Action>(action - kActions.begin())});
    if (rules.back().action == Action::rnr) rules.back().filter.direction = Direction::in;
    return read_action(word, rules.back());
  }
  if (rules.empty()) return word.mistake("a rule starts with " + alternatives(kActions));
  if (std::ranges::count(kFilters, word.name) == 0) {
    return word.mistake(text("choose a fault ({}) or a filter ({})", alternatives(kActions),
                             alternatives(kFilters)));
  }
  VERBENA_CHECK(read_filter(word, rules.back()));
  rules.back().text += "," + word.text();
  return {};
}

}  // namespace

Trigger Rule::trigger() const {
  if (action <= Action::rnr) return Trigger::packet;
  if (action == Action::error)
    return filter.direction == Direction::in ? Trigger::packet : Trigger::post;
  if (action == Action::fail) return Trigger::call;
  const bool is_at_once =
      serial >= kFirstLive && !filter.is_exact() && filter.opcode.empty() && chance == 1;
  return action == Action::fatal && !is_at_once ? Trigger::post : Trigger::none;
}

Result<Rules> parse_rules(std::string_view written) {
  if (written.size() > kMaxRulesSize)
    return refuse(EINVAL, "the fault rules have more than {} letters", kMaxRulesSize);
  Rules rules;
  for (const Word& word : split_words(written)) VERBENA_CHECK(read_word(word, rules));
  return rules;
}

std::string to_string(const Rules& rules) {
  std::string written;
  for (const Rule& rule : rules) append_listed(written, rule.text, ";");
  return written;
}

void add_rule(Rules& rules, const Rule& rule) {
  std::erase_if(rules, [&](const Rule& old) {
    return old.action == rule.action && old.verb == rule.verb && old.filter == rule.filter;
  });
  rules.push_back(rule);
}

}  // namespace verbena::faults
