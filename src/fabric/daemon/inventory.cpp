#include "fabric/daemon/inventory.hpp"

#include "fabric/control/port_states.hpp"

namespace verbena {

Inventory::Inventory(EventLoop& loop, os::Descriptor news, std::function<void()> on_change)
    : on_change_{std::move(on_change)}, news_{loop, std::move(news), [this] { refresh(); }} {}

Result<Inventory::Devices> Inventory::find(const Settings& settings,
                                           const faults::Rules& live_rules) {
  std::erase_if(devices_, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<Set>& known = devices_[settings.to_lines()];
  std::shared_ptr<Set> set = known.lock();
  if (!set) {
    VERBENA_TRY(ports, describe_ports(settings));
    known = set = std::make_shared<Set>(Set{std::move(ports), settings.faults});
    for (const faults::Rule& rule : live_rules) faults::add_rule(set->rules, rule);
  }
  refresh();  // The kernel's word of a change can take a second to come.
  return Devices{set, &set->ports};
}

void Inventory::change_rules(const std::function<void(faults::Rules&)>& change) {
  for (const auto& [settings, held] : devices_) {
    if (const auto set = held.lock()) change(set->rules);
  }
  refresh();
}

void Inventory::refresh() {
  os::drain(news_.fd);
  const auto interfaces = os::list_interfaces();
  if (!interfaces) return;
  bool has_changed = false;
  for (const auto& [settings, held] : devices_) {
    const auto set = held.lock();
    if (!set) continue;
    const auto before = control::write_port_states(set->ports);
    for (Port& port : set->ports) follow_interfaces(port, *interfaces, set->rules);
    has_changed = has_changed || control::write_port_states(set->ports) != before;
  }
  if (has_changed) on_change_();
}

}  // namespace verbena
