#pragma once

#include <array>
#include <optional>

#include "base/address_vector.hpp"

namespace verbena::wire {

inline constexpr std::uint16_t kRocePort = 4791;
inline constexpr unsigned kIpv4HeaderSize = 20;
inline constexpr unsigned kGrhSize = 40;  ///< Also an IPv6 header, which has the same layout.
inline constexpr unsigned kUdpHeaderSize = 8;
inline constexpr unsigned kIcrcSize = 4;
inline constexpr std::uint32_t kFlowLabelMask = 0xF'FFFF;

/// The checksum of RFC 1071. `words` must have an even number of bytes.
std::uint16_t internet_checksum(Bytes words);

/// Writes the IPv4 header of a UDP datagram that may not be fragmented, with a zero checksum.
void encode_ipv4(const AddressVector& av, std::uint16_t identification, std::size_t udp_size,
                 MutableBytes out);

/// Writes an IPv6 header or, for an address vector with LIDs, a global route header.
void encode_grh(const AddressVector& av, std::size_t payload_size, MutableBytes out);

/// The 40 bytes in front of every datagram that a UD queue pair receives.
using GrhBuffer = std::array<std::uint8_t, kGrhSize>;

/// `transport_size` covers the BTH to the padding. An IPv4 header takes the last 20 bytes.
GrhBuffer grh_buffer(const AddressVector& av, std::size_t transport_size);

/// The addresses in a prefix, if it holds a valid header.
std::optional<AddressVector> parse_prefix(std::span<const std::uint8_t, kGrhSize> prefix);

/// The IP group that carries a multicast GID. Over IPv4, one that is not itself an IPv4 group is
/// hashed into 239.0.0.0/8.
Gid ip_group_for(const Gid& multicast_gid, bool over_ipv4);

}  // namespace verbena::wire
