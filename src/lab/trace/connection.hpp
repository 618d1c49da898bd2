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

/// The end that speaks first is on the left.
enum Side : std::uint8_t { kLeft, kRight };

constexpr Side opposite(Side side) { return side == kLeft ? kRight : kLeft; }

/// Where a packet falls in its sender's sequence.
enum class Turn : std::uint8_t {
  in_order,
  late,           ///< Overtaken on the way.
  duplicate,      ///< Copied on the way.
  retransmitted,  ///< Sent again.
  stray,          ///< An answer to a PSN that has not been sent.
};

/// A packet on its way from one end to the other.
struct Crossing {
  const Packet* packet;
  Side from;
  Turn turn = Turn::in_order;
};

/// Two endpoints and all that passes between them, the CM's messages about them included.
struct Connection {
  std::array<Endpoint, 2> ends;
  std::vector<Crossing> crossings;
};

/// Sorts packets into connections, which come in the order of their first packets.
std::vector<Connection> find_connections(std::span<const Packet> packets);

}  // namespace verbena::trace
