#include "fabric/daemon/device_monitor.hpp"

#include "fabric/control/port_states.hpp"

namespace verbena {

DeviceMonitor::DeviceMonitor(EventLoop& loop, os::Descriptor netlink,
                             std::function<void()> on_change)
    : on_change_{std::move(on_change)}, netlink_{loop, std::move(netlink), [this] { refresh(); }} {}

Result<DeviceMonitor::Devices> DeviceMonitor::find(const Settings& settings,
                                                   const faults::Rules& live_rules) {
  std::erase_if(devices_, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<DeviceSet>& known = devices_[settings.to_lines()];
  std::shared_ptr<DeviceSet> set = known.lock();
  if (!set) {
    VERBENA_TRY(ports, describe_ports(settings));
    known = set = std::make_shared<DeviceSet>(DeviceSet{std::move(ports), settings.faults});
    for (const faults::Rule& rule : live_rules) faults::add_rule(set->rules, rule);
  }
  refresh();  // The kernel's notification of a change can take a second.
  return Devices{set, &set->ports};
}

void DeviceMonitor::change_rules(const std::function<void(faults::Rules&)>& change) {
  for (const auto& [settings, weak] : devices_) {
    if (const auto set = weak.lock()) change(set->rules);
  }
  refresh();
}

void DeviceMonitor::refresh() {
  os::drain(netlink_.fd);
  const auto interfaces = os::list_interfaces();
  if (!interfaces) return;
  bool has_changed = false;
  for (const auto& [settings, weak] : devices_) {
    const auto set = weak.lock();
    if (!set) continue;
    const auto before = control::write_port_states(set->ports);
    for (Port& port : set->ports) refresh_port(port, *interfaces, set->rules);
    has_changed = has_changed || control::write_port_states(set->ports) != before;
  }
  if (has_changed) on_change_();
}

}  // namespace verbena
