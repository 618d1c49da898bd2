#pragma once

#include "config/ports.hpp"
#include "daemon/event_loop.hpp"

namespace verbena {

/// The devices that the fabric's processes see, kept in step with the machine's interfaces.
class Inventory {
 public:
  /// The devices of one set of options. They are followed while a copy of this exists.
  using Devices = std::shared_ptr<const std::vector<Port>>;

  /// `news` is from os::watch_interfaces().
  Inventory(EventLoop& loop, os::Descriptor news, std::function<void()> on_change);

  Result<Devices> find(std::string_view settings);

 private:
  void refresh();

  std::function<void()> on_change_;
  Watched news_;
  std::map<std::string, std::weak_ptr<std::vector<Port>>> devices_;
};

}  // namespace verbena
