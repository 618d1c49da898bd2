#include "cli/fault.hpp"

#include "fabric/control/control_requests.hpp"

namespace verbena {

Result<> change_faults(const std::string& fabric, const std::string& input) {
  using control::Opcode;
  const Opcode ask = lower_case(trimmed(input)) == "clear" ? Opcode::clear_faults
                     : trimmed(input).empty()              ? Opcode::survey
                                                           : Opcode::add_faults;
  if (ask == Opcode::add_faults) VERBENA_CHECK(faults::parse_rules(input));
  auto daemon = control::Client::open_existing(fabric);
  if (!daemon && daemon.error().code == ECONNREFUSED) {
    return refuse(
        ENOENT,
        "no program has a device open on the fabric \"{}\"; start one first, or give it --fault",
        fabric);
  }
  VERBENA_CHECK(daemon);
  VERBENA_TRY(reply, daemon->survey(ask, input));
  if (ask != Opcode::survey) request_of_all(*daemon, reply.members, &control::ControlPage::reload);
  for (const std::string& rule : split_list(reply.text.view(), ";")) std::puts(rule.c_str());
  return {};
}

}  // namespace verbena
