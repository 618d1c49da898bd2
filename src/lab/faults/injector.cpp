#include "lab/faults/injector.hpp"

#include "lab/faults/vocabulary.hpp"

namespace verbena::faults {
namespace {

/// One step of SplitMix64.
constexpr std::uint64_t mixed(std::uint64_t value) {
  value += 0x9E37'79B9'7F4A'7C15;
  value = (value ^ value >> 30) * 0xBF58'476D'1CE4'E5B9;
  value = (value ^ value >> 27) * 0x94D0'49BB'1331'11EB;
  return value ^ value >> 31;
}

bool matches_name(const Rule& rule, std::string_view name) {
  if (rule.action == Action::fail) return name == rule.verb || name == rule.verb + "_ex";
  const std::string& wanted = rule.filter.opcode;
  if (!wanted.empty()) return name == wanted || (wanted == "cm" && is_management(name));
  // The daemon counts the connection manager's messages apart, so "the fifth" would be two packets.
  return !rule.filter.is_exact() || !is_management(name);
}

}  // namespace

Rules Injector::adopt(const Rules& rules) {
  const std::vector<Entry> before = std::exchange(entries_, {});
  Rules fresh;
  triggers_ = 0;
  for (const Rule& rule : rules) {
    const auto old = std::ranges::find(before, rule.serial,
                                       [](const Entry& entry) { return entry.rule.serial; });
    if (old == before.end()) fresh.push_back(rule);
    entries_.push_back({rule, old != before.end() ? old->matches : 0});
    triggers_ |= 1U << static_cast<unsigned>(rule.trigger());
  }
  return fresh;
}

Rules Injector::rules() const {
  Rules all;
  std::ranges::transform(entries_, std::back_inserter(all), &Entry::rule);
  return all;
}

bool Injector::has_rule(std::string_view written) const {
  return std::ranges::any_of(entries_,
                             [&](const Entry& entry) { return entry.rule.text == written; });
}

bool Injector::matches(const Rule& rule, const Subject& subject) {
  const Filter& filter = rule.filter;
  const bool needs_receive = rule.trigger() == Trigger::packet && rule.action >= Action::rnr;
  return (filter.device.empty() || filter.device == subject.device) &&
         (filter.direction == Direction::both || filter.direction == subject.direction) &&
         (filter.qp == 0 || filter.qp == subject.qpn || filter.qp == subject.qp_ordinal) &&
         (!needs_receive || subject.takes_receive) && matches_name(rule, subject.name);
}

bool Injector::is_chosen(const Rule& rule, std::uint64_t nth) const {
  if (nth < rule.filter.first || nth > rule.filter.last) return false;
  const std::uint64_t draw = mixed(mixed(mixed(seed_) + rule.serial) + nth);
  return static_cast<double>(draw >> 11) * 0x1p-53 < rule.chance;
}

}  // namespace verbena::faults
