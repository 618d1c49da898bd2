#pragma once

#include "adapter/device/device.hpp"

/// Keeps a process's ports and fault rules in step with the daemon's. These functions wait for the
/// daemon, so they lock the device only to apply what it has said.
namespace verbena {

/// A rule that acts once, on being given, does not act on a process that joins later.
enum class Reload : std::uint8_t { on_joining, on_change };

void reload(Device& device, FabricMember& member, Reload occasion);
/// Starts receiving on those of a port's addresses that have no socket yet, if it is on the wire.
Result<> open_sockets(Device& device, FabricMember& member, control::Client& daemon,
                      const Port& port);
/// Whether each port's device is plugged in.
std::vector<bool> find_present(Device& device);

}  // namespace verbena
