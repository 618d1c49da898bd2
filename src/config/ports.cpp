#include "config/ports.hpp"

#include <algorithm>

#include "os/network.hpp"
#include "verbs/limits.hpp"
#include "wire/network_header.hpp"
#include "wire/opcode.hpp"

namespace verbena {
namespace {

using os::Interface;
using Interfaces = std::vector<Interface>;

constexpr std::uint64_t kLinkLocalPrefix = 0xFE80'0000'0000'0000;

ibv_mtu largest_mtu_within(unsigned link_mtu) {
  constexpr unsigned kOverhead =
      wire::kGrhSize + wire::kUdpHeaderSize + wire::kMaxHeaderSize + wire::kIcrcSize;
  int mtu = IBV_MTU_4096;
  while (mtu > IBV_MTU_256 && mtu_bytes(static_cast<ibv_mtu>(mtu)) + kOverhead > link_mtu) --mtu;
  return static_cast<ibv_mtu>(mtu);
}

/// A locally administered EUI-64 that every process works out alike.
std::uint64_t make_guid(std::string_view identity) {
  return 0x02ULL << 56 | stable_hash(identity) >> 8;
}

void add_gid(Port& port, const Gid& address, const Interface& interface) {
  if (port.find_gid(address) != nullptr || port.gids.size() == limits::kGids) return;
  // Programs assume that the first address is at index 0, or else that it is at 1.
  port.gids.resize(port.gids.empty() ? 2 : port.gids.size() + 1,
                   {address, interface.name, interface.index});
}

Result<> attach(Port& port, const std::string& netdev, const Interfaces& interfaces) {
  const auto interface = std::ranges::find(interfaces, netdev, &Interface::name);
  if (interface == interfaces.end()) {
    std::string names;
    for (const Interface& each : interfaces) append_listed(names, each.name);
    return refuse(ENODEV, "--netdev {}: there is no such interface; choose from {}", netdev, names);
  }
  if (interface->addresses.empty()) {
    return refuse(EADDRNOTAVAIL, "--netdev {0}: it has no address; give it one with ip address add",
                  netdev);
  }
  for (const Gid& address : interface->addresses) add_gid(port, address, *interface);
  port.netdev = netdev;
  port.mtu = largest_mtu_within(interface->mtu);
  port.is_up = interface->is_up;
  port.guid = make_guid(
      text("{} {} {}", port.name, to_string(port.gids[0].gid), stable_hash(interface->mac)));
  return {};
}

/// The nth device with no interface is 127.0.0.n. The first also stands for the machine's other
/// addresses, or on the wire for those of the loopback interface.
Result<> serve_this_machine(Port& port, unsigned nth, const Interfaces& interfaces) {
  const auto loopback = std::ranges::find(interfaces, true, &Interface::is_loopback);
  if (loopback == interfaces.end() || (port.wire_only && !loopback->is_up)) {
    return refuse(ENETDOWN, "the loopback interface is down; run ip link set lo up");
  }
  add_gid(port, Gid::from_ipv4(INADDR_LOOPBACK + nth), *loopback);
  for (const Interface& interface : interfaces) {
    if (nth > 0 || (port.wire_only && !interface.is_loopback)) continue;
    for (const Gid& address : interface.addresses) add_gid(port, address, interface);
  }
  if (port.wire_only) {
    port.netdev = loopback->name;
    port.mtu = largest_mtu_within(loopback->mtu);
  }
  port.guid = make_guid(text("{} {}", port.name, nth));
  return {};
}

void make_infiniband(Port& port) {
  port.guid = make_guid(text("{} ib {}", port.name, port.index));
  port.lid = static_cast<std::uint16_t>((port.index + 1) << Port::kLidMaskBits);
  port.pkeys.push_back(port.pkeys[0] & ~Port::kFullMember);
  Writer gid{port.gids.emplace_back().gid.bytes};
  gid.put<std::uint64_t>(kLinkLocalPrefix);
  gid.put<std::uint64_t>(port.guid);
}

}  // namespace

Result<std::vector<Port>> describe_ports(const Settings& settings) {
  const std::size_t attached = settings.netdevs.size();
  const std::size_t count = std::max({std::size_t{1}, attached, settings.devices.size()});
  if (count > limits::kDevices)
    return refuse(EINVAL, "there can be at most {} devices", limits::kDevices);
  if (settings.link == LinkKind::ib && (settings.wire || attached > 0)) {
    return refuse(EINVAL, "--link ib joins local processes only; leave out --wire and --netdev");
  }
  auto interfaces = os::list_interfaces();
  VERBENA_CHECK(interfaces);

  std::vector<Port> ports;
  for (unsigned index = 0; index < count; ++index) {
    Port port{.name = index < settings.devices.size() ? settings.devices[index]
                                                      : text("verbena{}", index),
              .index = index,
              .kind = settings.link,
              .wire_only = settings.wire};
    if (std::ranges::count(ports, port.name, &Port::name) > 0) {
      return refuse(EINVAL, "two devices are named {}; give each its own name", port.name);
    }
    for (const Interface& interface : *interfaces) {
      std::ranges::copy(interface.addresses, std::back_inserter(port.machine_addresses));
    }
    if (port.kind == LinkKind::ib) {
      make_infiniband(port);
    } else if (index < attached) {
      VERBENA_CHECK(attach(port, settings.netdevs[index], *interfaces));
    } else {
      VERBENA_CHECK(serve_this_machine(port, static_cast<unsigned>(index - attached), *interfaces));
    }
    ports.push_back(std::move(port));
  }
  return ports;
}

}  // namespace verbena
