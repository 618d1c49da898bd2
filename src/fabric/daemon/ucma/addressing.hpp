#pragma once

#include "fabric/daemon/ucma/cm_id.hpp"

/// Resolves IP addresses to devices and paths.
namespace verbena::ucma {

using Ports = std::span<const Port>;

/// Whether binding to an address leaves an id without a device. In the kernel that is also true of
/// every loopback address; here only of those that belong to no device.
bool is_wildcard(Ports ports, const cm::Endpoint& endpoint);

/// The device that has one of this machine's addresses, with the source of its path filled in.
/// As in the kernel, a loopback address that no device has stands for the first device.
Result<DeviceBinding> find_device(Ports ports, const Gid& address);

struct Resolution {
  Gid source;  ///< The IP address to connect from.
  DeviceBinding device;
};

/// Resolves the path from `source`, which may be a wildcard, to `destination`.
Result<Resolution> resolve(Ports ports, const cm::Endpoint& source, const Gid& destination);

/// The device in `ports` that received a request, if any, with the return path.
std::optional<DeviceBinding> find_receiver(Ports ports, const cm::Route& arrival);

/// The path to the multicast group that an IP address names.
Result<AddressVector> path_to_group(const DeviceBinding& device, const Gid& address);

}  // namespace verbena::ucma
