#include "cli/fault.hpp"

#include "fabric/control/control_requests.hpp"

namespace verbena {

Result<> change_faults(const std::string& fabric, const std::string& input) {
  using control::Opcode;
  const Opcode opcode = lower_case(trimmed(input)) == "clear" ? Opcode::clear_faults
                        : trimmed(input).empty()              ? Opcode::query_fabric
                                                              : Opcode::add_faults;
  if (opcode == Opcode::add_faults) VERBENA_CHECK(faults::parse_rules(input));
  auto daemon = control::Client::open_existing(fabric);
  if (!daemon && daemon.error().code == ECONNREFUSED) {
    return refuse(
        ENOENT,
        "no program has a device open on the fabric \"{}\"; start one first, or give it --fault",
        fabric);
  }
  VERBENA_CHECK(daemon);
  VERBENA_TRY(reply, daemon->query_fabric(opcode, input));
  if (opcode != Opcode::query_fabric)
    request_of_all(*daemon, reply.members, &control::ControlPage::reload);
  for (const std::string& rule : split_list(reply.text.view(), ";")) std::puts(rule.c_str());
  return {};
}

}  // namespace verbena
