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

/// The addresses that a port has now. One with no interface is 127.0.0.n. The first of those also
/// stands for the machine's other addresses, or on the wire for those of the loopback interface.
std::vector<GidEntry> addresses_of(const Port& port, const Interfaces& interfaces) {
  std::vector<GidEntry> all;
  const bool is_first = port.home == Gid::from_ipv4(INADDR_LOOPBACK);
  for (const Interface& interface : interfaces) {
    if (interface.is_loopback && !port.home.is_zero())
      all.insert(all.begin(), {port.home, interface.name, interface.index});
    const bool is_ours = port.home.is_zero()
                             ? interface.name == port.netdev
                             : is_first && (interface.is_loopback || !port.wire_only);
    if (!is_ours) continue;
    for (const Gid& address : interface.addresses)
      all.push_back({address, interface.name, interface.index});
  }
  return all;
}

void add_gid(Port& port, const GidEntry& entry) {
  std::vector<GidEntry>& table = port.gids;
  const auto is_empty = [](const GidEntry& slot) { return slot.gid.is_zero(); };
  auto slot = std::ranges::find_if(table, [&](const GidEntry& each) {
    return each.gid == entry.gid || (is_empty(each) && each.former == entry.gid);
  });
  if (table.empty()) table.resize(2), slot = table.begin();
  if (slot == table.end())
    slot = std::find_if(table.begin() + (entry.gid.is_ipv4() ? 0 : 2), table.end(), is_empty);
  if (slot == table.end() && table.size() == limits::kGids) return;
  if (slot == table.end()) slot = table.emplace(slot);
  *slot = entry;
  table[1] =
      table[0];  // Programs assume that the first address is at index 0, or else that it is at 1.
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
  port.netdev = netdev;
  port.mac = interface->mac;
  // Addresses come and go, so they name only a device that has no Ethernet address.
  port.guid =
      make_guid(text("{} {} {}", port.name, stable_hash(port.mac),
                     port.mac == decltype(port.mac){} ? to_string(interface->addresses[0]) : ""));
  return {};
}

Result<> serve_this_machine(Port& port, unsigned nth, const Interfaces& interfaces) {
  const auto loopback = std::ranges::find(interfaces, true, &Interface::is_loopback);
  if (loopback == interfaces.end() || (port.wire_only && !loopback->is_up)) {
    return refuse(ENETDOWN, "the loopback interface is down; run ip link set lo up");
  }
  port.home = Gid::from_ipv4(INADDR_LOOPBACK + nth);
  if (port.wire_only) port.netdev = loopback->name;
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

void follow_interfaces(Port& port, const Interfaces& interfaces) {
  port.machine_addresses.clear();
  for (const Interface& interface : interfaces)
    std::ranges::copy(interface.addresses, std::back_inserter(port.machine_addresses));
  if (port.kind == LinkKind::ib) return;

  const std::vector<GidEntry> addresses = addresses_of(port, interfaces);
  for (GidEntry& slot : port.gids) {
    if (!slot.gid.is_zero() && std::ranges::count(addresses, slot.gid, &GidEntry::gid) == 0)
      slot.former = std::exchange(slot.gid, {});
  }
  for (const GidEntry& entry : addresses) add_gid(port, entry);

  const auto interface = std::ranges::find(interfaces, port.netdev, &Interface::name);
  port.is_up = port.netdev.empty() || (interface != interfaces.end() && interface->is_up);
  if (interface != interfaces.end()) port.mtu = largest_mtu_within(interface->mtu);
}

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
              .wire_only = settings.wire || settings.link == LinkKind::iwarp,
              .congestion = settings.congestion,
              .mpa = settings.mpa};
    if (std::ranges::count(ports, port.name, &Port::name) > 0) {
      return refuse(EINVAL, "two devices are named {}; give each its own name", port.name);
    }

    if (port.kind == LinkKind::ib) {
      make_infiniband(port);
    } else if (index < attached) {
      VERBENA_CHECK(attach(port, settings.netdevs[index], *interfaces));
    } else {
      VERBENA_CHECK(serve_this_machine(port, static_cast<unsigned>(index - attached), *interfaces));
    }
    if (port.mac == decltype(port.mac){}) std::memcpy(port.mac.data(), &port.guid, port.mac.size());
    follow_interfaces(port, *interfaces);
    ports.push_back(std::move(port));
  }
  return ports;
}

}  // namespace verbena
