#pragma once

#include "fabric/daemon/ucma/identifier.hpp"

/// From IP addresses to devices and paths.
namespace verbena::ucma {

using Ports = std::span<const Port>;

/// Whether binding to an address leaves an id without a device. The kernel says so of every
/// loopback address too; here that holds for those that are no device's own.
bool is_wildcard(Ports ports, const cm::Endpoint& endpoint);

/// The device that has one of this machine's addresses, with the source of its path filled in.
/// As in the kernel, a loopback address that no device has stands for the first device.
Result<Binding> find_device(Ports ports, const Gid& address);

struct Resolution {
  Gid source;  ///< The IP address to connect from.
  Binding device;
};

/// The way from `source`, which may be a wildcard, to `destination`.
Result<Resolution> resolve(Ports ports, const cm::Endpoint& source, const Gid& destination);

/// The device that a request has come to, with the path back, if it is one of these.
std::optional<Binding> find_receiver(Ports ports, const cm::Route& arrival);

/// The path to the multicast group that an IP address names.
Result<AddressVector> path_to_group(const Binding& device, const Gid& address);

}  // namespace verbena::ucma
