#include "fabric/daemon/ucma/addressing.hpp"

#include <algorithm>

namespace verbena::ucma {
namespace {

constexpr std::uint8_t kHopLimit = 64;

DeviceBinding make_binding(const Port& port, const Gid& source) {
  return {&port, {.source = source, .source_lid = port.lid, .hop_limit = kHopLimit}};
}

/// The first GID of the same IP version as `like`, or else the very first.
Gid default_gid(const Port& port, const Gid& like) {
  const auto found = std::ranges::find_if(port.gids, [&](const GidEntry& entry) {
    return !entry.gid.is_zero() && entry.gid.is_ipv4() == like.is_ipv4();
  });
  return (found != port.gids.end() ? *found : port.gids[0]).gid;
}

bool is_this_machine(Ports ports, const Gid& address) {
  return address.is_loopback() || std::ranges::count(ports[0].machine_addresses, address) > 0;
}

/// For a local or multicast destination, any device will do if the routed source address has none.
Result<Gid> choose_source(Ports ports, const Gid& destination) {
  const auto has_device = [&](const Gid& address) {
    return find_device(ports, address).has_value();
  };
  const bool is_local = is_this_machine(ports, destination);
  if (is_local && has_device(destination)) return destination;
  // A link-local address is on whichever interface the device is.
  auto routed = os::find_route({}, destination, ports[0].gids[0].interface_index);
  if ((is_local || destination.is_multicast()) && !(routed && has_device(*routed))) {
    return default_gid(ports[0], destination);
  }
  return routed;
}

}  // namespace

bool is_wildcard(Ports ports, const cm::Endpoint& endpoint) {
  const auto has_address = [&](const Port& port) {
    return port.kind == LinkKind::ib || port.find_gid(endpoint.address) != nullptr;
  };
  return endpoint.is_any() ||
         (endpoint.address.is_loopback() && std::ranges::none_of(ports, has_address));
}

Result<DeviceBinding> find_device(Ports ports, const Gid& address) {
  for (const Port& port : ports) {
    if (port.find_gid(address) == nullptr) continue;
    if (port.injected.is_unplugged)
      return refuse(ENODEV, "{} is unplugged; run verbena fault plug", port.name);
    return make_binding(port, address);
  }
  if (!is_this_machine(ports, address)) {
    return refuse(EADDRNOTAVAIL,
                  "{} is not an address of this machine; use one that ip address shows",
                  to_string(address));
  }
  if (address.is_loopback() || ports[0].kind == LinkKind::ib)
    return make_binding(ports[0], default_gid(ports[0], address));
  return refuse(ENODEV, "no device has the address {}; attach one to its interface with --netdev",
                to_string(address));
}

Result<Resolution> resolve(Ports ports, const cm::Endpoint& source, const Gid& destination) {
  const bool is_remote = !is_this_machine(ports, destination) && !destination.is_multicast();
  if (is_remote && ports[0].netdev.empty()) {
    return refuse(ENETUNREACH,
                  "{} is not an address of this machine; to reach others, attach the device to an "
                  "interface with --netdev",
                  to_string(destination));
  }
  VERBENA_TRY(address, source.is_any() ? choose_source(ports, destination) : source.address);
  VERBENA_TRY(device, find_device(ports, address));
  AddressVector& path = device.path;
  path.destination = destination;
  if (is_remote) {
    if (device.port->netdev.empty())
      return refuse(ENETUNREACH, "{} is on no interface; bind to another address",
                    device.port->name);
    VERBENA_CHECK(os::find_route(path.source, destination, device.interface()));
  } else if (const auto target = find_device(ports, destination)) {
    path.destination = target->path.source;
    path.destination_lid = target->path.source_lid;
  }
  if (device.port->kind == LinkKind::ib) path.hop_limit = 0;
  path.source = path.source.is_ipv4() == path.destination.is_ipv4()
                    ? path.source
                    : default_gid(*device.port, path.destination);
  return Resolution{address, device};
}

std::optional<DeviceBinding> find_receiver(Ports ports, const cm::Route& arrival) {
  const auto port = std::ranges::find_if(ports, [&](const Port& each) {
    return !each.injected.is_unplugged && each.is_addressed_by(arrival.av) &&
           (!arrival.is_wire || !each.netdev.empty());
  });
  if (port == ports.end()) return std::nullopt;
  DeviceBinding device{&*port, arrival.reversed().av};
  device.path.hop_limit = port->kind == LinkKind::ib ? 0 : kHopLimit;
  return device;
}

Result<AddressVector> path_to_group(const DeviceBinding& device, const Gid& address) {
  if (!address.is_multicast()) {
    return refuse(EINVAL, "{} is not a multicast address; use one such as 239.1.1.1",
                  to_string(address));
  }
  AddressVector path = device.path;
  path.destination = address;
  path.hop_limit = kHopLimit;
  if (device.port->kind == LinkKind::ib) {
    // As IP over InfiniBand names groups: ff12:401b:ffff::/96 for IPv4.
    if (address.is_ipv4())
      path.destination = {{0xFF, 0x12, 0x40, 0x1B, 0xFF, 0xFF, 0, 0, 0, 0, 0, 0, address.bytes[12],
                           address.bytes[13], address.bytes[14], address.bytes[15]}};
    path.destination_lid = Port::kFirstMulticastLid | (stable_hash(address.bytes) & 0xFFF);
  }
  return path;
}

}  // namespace verbena::ucma
