#include "cli/fault.hpp"

#include "fabric/control/errands.hpp"

namespace verbena {

Result<> change_faults(const std::string& fabric, const std::string& written) {
  using control::Ask;
  const Ask ask = lower_case(trimmed(written)) == "clear" ? Ask::clear_faults
                  : trimmed(written).empty()              ? Ask::survey
                                                          : Ask::add_faults;
  if (ask == Ask::add_faults) VERBENA_CHECK(faults::parse_rules(written));
  auto daemon = control::Client::open_existing(fabric);
  if (!daemon && daemon.error().code == ECONNREFUSED) {
    return refuse(
        ENOENT,
        "no program has a device open on the fabric \"{}\"; start one first, or give it --fault",
        fabric);
  }
  VERBENA_CHECK(daemon);
  VERBENA_TRY(reply, daemon->survey(ask, written));
  if (ask != Ask::survey) send_on_errand(*daemon, reply.members, &control::Board::take_news);
  for (const std::string& rule : split_list(reply.text.view(), ";")) std::puts(rule.c_str());
  return {};
}

}  // namespace verbena
