#pragma once

#include "protocol/verbs/port.hpp"

/// The daemon follows the interfaces, so that sysfs, the connection manager and a program agree on
/// the index of each GID. This is how it tells a program what it knows.
namespace verbena::control {

std::vector<std::uint8_t> write_port_states(std::span<const Port> ports);

/// `ports` must be those of the same settings.
void read_port_states(Bytes states, std::span<Port> ports);

}  // namespace verbena::control
