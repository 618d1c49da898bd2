#include "daemon/inventory.hpp"

#include "control/port_states.hpp"

namespace verbena {

Inventory::Inventory(EventLoop& loop, os::Descriptor news, std::function<void()> on_change)
    : on_change_{std::move(on_change)}, news_{loop, std::move(news), [this] { refresh(); }} {}

Result<Inventory::Devices> Inventory::find(std::string_view settings) {
  std::erase_if(devices_, [](const auto& each) { return each.second.expired(); });
  if (const auto found = devices_.find(std::string{settings}); found != devices_.end()) {
    refresh();  // The kernel's word of a change can take a second to come.
    return found->second.lock();
  }
  VERBENA_TRY(ports, Settings::from_lines(settings).and_then(describe_ports));
  const auto devices = std::make_shared<std::vector<Port>>(std::move(ports));
  devices_[std::string{settings}] = devices;
  return devices;
}

void Inventory::refresh() {
  os::drain(news_.fd);
  const auto interfaces = os::list_interfaces();
  if (!interfaces) return;
  bool has_changed = false;
  for (const auto& [settings, held] : devices_) {
    const auto ports = held.lock();
    if (!ports) continue;
    const auto before = control::write_port_states(*ports);
    for (Port& port : *ports) follow_interfaces(port, *interfaces);
    has_changed = has_changed || control::write_port_states(*ports) != before;
  }
  if (has_changed) on_change_();
}

}  // namespace verbena
