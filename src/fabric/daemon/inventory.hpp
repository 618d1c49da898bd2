#pragma once

#include "fabric/config/ports.hpp"
#include "fabric/daemon/event_loop.hpp"

namespace verbena {

/// The devices that the fabric's processes see, kept in step with the machine's interfaces.
class Inventory {
 public:
  /// The devices of one set of options. They are followed while a copy of this exists.
  using Devices = std::shared_ptr<const std::vector<Port>>;

  /// `news` is from os::watch_interfaces().
  Inventory(EventLoop& loop, os::Descriptor news, std::function<void()> on_change);

  /// `live_rules` hold for devices that nobody has asked for before, after their own.
  Result<Devices> find(const Settings& settings, const faults::Rules& live_rules);
  /// Runs `change` on the fault rules of every set of devices.
  void change_rules(const std::function<void(faults::Rules&)>& change);

 private:
  struct Set {
    std::vector<Port> ports;
    faults::Rules rules;
  };

  void refresh();

  std::function<void()> on_change_;
  Watched news_;
  std::map<std::string, std::weak_ptr<Set>> devices_;
};

}  // namespace verbena
