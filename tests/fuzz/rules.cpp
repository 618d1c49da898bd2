#include "fabric/config/settings.hpp"
#include "fuzz/targets.hpp"
#include "lab/faults/injector.hpp"

namespace verbena::fuzz {

/// Rules and settings are printed, and read again by another process, so that must change nothing.
void rules(Input input) {
  const Bytes letters = input.bytes(SIZE_MAX);
  const std::string written{letters.begin(), letters.end()};
  if (const auto settings = Settings::from_lines(written))
    insist(Settings::from_lines(settings->to_lines()).value().to_lines() == settings->to_lines());

  const auto parsed = faults::parse_rules(written);
  if (!parsed) return insist(!parsed.error().reason.empty());
  insist(to_string(faults::parse_rules(to_string(*parsed)).value()) == to_string(*parsed));
  faults::Injector injector{1, *parsed};
  for (const faults::Rule& rule : *parsed)
    injector.evaluate(rule.trigger(), {.device = "verbena0", .name = "send"}, [](const auto&) {});
}

}  // namespace verbena::fuzz
