#pragma once

#include <vector>

#include "lab/trace/packet.hpp"

namespace verbena::trace {

/// One lifeline. Both ends of a connection often have the same address.
struct Endpoint {
  Gid address;
  std::optional<Qpn> qpn;  ///< A connected QP is named only by what is sent to it.

  bool operator==(const Endpoint&) const = default;
  auto operator<=>(const Endpoint&) const = default;
};

/// The end that sends first is on the left.
enum Side : std::uint8_t { kLeft, kRight };

constexpr Side opposite(Side side) { return side == kLeft ? kRight : kLeft; }

/// Where a packet falls in its sender's sequence.
enum class Ordering : std::uint8_t {
  in_order,
  out_of_order,    ///< Overtaken on the way.
  duplicate,       ///< Copied on the way.
  retransmitted,   ///< Sent again.
  unexpected_psn,  ///< A response to a PSN that has not been sent.
};

/// A packet, with the side that sent it and its place in that side's sequence.
struct DirectedPacket {
  const Packet* packet;
  Side from;
  Ordering ordering = Ordering::in_order;
};

/// Two endpoints and all that passes between them, the CM's messages about them included.
struct Connection {
  std::array<Endpoint, 2> ends;
  std::vector<DirectedPacket> packets;
};

/// Sorts packets into connections, which come in the order of their first packets.
std::vector<Connection> find_connections(std::span<const Packet> packets);

}  // namespace verbena::trace
