#pragma once

#include "base/gid.hpp"

namespace verbena::wire {

/// The parts of the IP and UDP headers that a RoCEv2 packet's invariant CRC covers.
struct Flow {
  Gid source;
  Gid destination;
  std::uint16_t source_port = 0;
};

/// Fills the last four bytes of `datagram`, which starts at the BTH, with its ICRC.
/// `identification` is what the IPv4 header will say; IPv6 has no such field.
void write_icrc(const Flow& flow, std::uint16_t identification, MutableBytes datagram);

/// Whether the ICRC is right. A socket does not show the IPv4 Identification, so over IPv4 this
/// asks whether any Identification would make it right, which leaves a check 16 bits strong.
bool has_valid_icrc(const Flow& flow, Bytes datagram);

}  // namespace verbena::wire
