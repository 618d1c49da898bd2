#include "lab/trace/datagram.hpp"

#include <linux/if_ether.h>
#include <netinet/ip.h>
#include <pcap/dlt.h>

#include "protocol/wire/network_header.hpp"

namespace verbena::trace {
namespace {

constexpr unsigned kVlanTagSize = 4;

std::uint16_t word_at(Bytes bytes, std::size_t offset) {
  return Reader{bytes.subspan(offset)}.take<std::uint16_t>();
}

Bytes skip(Bytes bytes, std::size_t count) { return bytes.subspan(std::min(count, bytes.size())); }

std::optional<Datagram> unwrap_udp(Bytes udp, const Gid& source, const Gid& destination,
                                   unsigned traffic_class) {
  if (udp.size() < wire::kUdpHeaderSize || word_at(udp, 2) != wire::kRocePort) return std::nullopt;
  const unsigned length = word_at(udp, 4);
  if (length < wire::kUdpHeaderSize) return std::nullopt;
  // Ethernet may add padding and its checksum.
  udp = udp.first(std::min<std::size_t>(udp.size(), length));
  return Datagram{.source = source,
                  .destination = destination,
                  .is_ecn_marked = IPTOS_ECN(traffic_class) == IPTOS_ECN_CE,
                  .size = length - wire::kUdpHeaderSize,
                  .captured = udp.subspan(wire::kUdpHeaderSize)};
}

std::optional<Datagram> unwrap_ipv4(Bytes ip) {
  const unsigned header_size = 4 * (ip[0] & 0xFU);
  if (header_size < wire::kIpv4HeaderSize || ip.size() < header_size) return std::nullopt;
  const bool is_later_fragment = (word_at(ip, 6) & IP_OFFMASK) != 0;
  if (ip[9] != IPPROTO_UDP || is_later_fragment) return std::nullopt;
  Reader addresses{ip.subspan(12)};
  const Gid source = Gid::from_ipv4(addresses.take<std::uint32_t>());
  const Gid destination = Gid::from_ipv4(addresses.take<std::uint32_t>());
  return unwrap_udp(ip.subspan(header_size), source, destination, ip[1]);
}

std::optional<Datagram> unwrap_ipv6(Bytes ip) {
  if (ip.size() < wire::kGrhSize) return std::nullopt;
  unsigned next = ip[6];
  Bytes rest = ip.subspan(wire::kGrhSize);
  while (rest.size() >= 2 &&
         (next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_DSTOPTS)) {
    next = rest[0];
    rest = skip(rest, 8 * (rest[1] + 1U));
  }
  if (next != IPPROTO_UDP) return std::nullopt;
  return unwrap_udp(rest, Gid::from_bytes(ip.subspan<8, 16>()),
                    Gid::from_bytes(ip.subspan<24, 16>()), word_at(ip, 0) >> 4U);
}

std::optional<Datagram> unwrap_ip(Bytes ip) {
  if (ip.empty()) return std::nullopt;
  if (ip[0] >> 4 == 4) return unwrap_ipv4(ip);
  if (ip[0] >> 4 == 6) return unwrap_ipv6(ip);
  return std::nullopt;
}

}  // namespace

std::optional<LinkLayer> LinkLayer::of(int link_type) {
  switch (link_type) {
    case DLT_EN10MB:
      return LinkLayer{14, 12};
    case DLT_LINUX_SLL:
      return LinkLayer{16, 14};
    case DLT_LINUX_SLL2:
      return LinkLayer{20, 0};
    case DLT_RAW:
    case DLT_IPV4:
    case DLT_IPV6:
      return LinkLayer{0, 0};
    default:
      return std::nullopt;
  }
}

std::optional<Datagram> LinkLayer::unwrap(Bytes frame) const {
  if (header_size_ == 0) return unwrap_ip(frame);
  if (frame.size() < header_size_) return std::nullopt;
  unsigned ethertype = word_at(frame, ethertype_at_);
  Bytes rest = frame.subspan(header_size_);
  while (rest.size() >= kVlanTagSize &&
         (ethertype == ETH_P_8021Q || ethertype == ETH_P_8021AD || ethertype == ETH_P_QINQ1)) {
    ethertype = word_at(rest, 2);
    rest = rest.subspan(kVlanTagSize);
  }
  return ethertype == ETH_P_IP || ethertype == ETH_P_IPV6 ? unwrap_ip(rest) : std::nullopt;
}

}  // namespace verbena::trace
