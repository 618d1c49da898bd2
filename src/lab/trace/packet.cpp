#include "lab/trace/packet.hpp"

#include "protocol/wire/network_header.hpp"

namespace verbena::trace {
namespace {

/// A MAD's common header and the two IDs: enough to name it and to tell whose it is.
constexpr unsigned kMadIdentitySize = 32;

/// The whole words at the front of `bytes`, with zeros for what the snap length cut off.
template <std::size_t Size>
std::array<std::uint8_t, Size> zero_padded(Bytes bytes) {
  std::array<std::uint8_t, Size> whole{};
  std::ranges::copy(bytes.first(std::min(Size, bytes.size() / 4 * 4)), whole.begin());
  return whole;
}

/// Reads a BTH whatever its opcode and version, by showing the parser one that it accepts.
wire::Header parse_bth_only(Bytes bytes) {
  auto bth = zero_padded<wire::kBthSize>(bytes);
  bth[0] = wire::opcode(wire::Service::rc, wire::Operation::send);
  bth[1] = 0;
  wire::Header header;
  wire::parse_header(bth, header);
  header.opcode = bytes[0];
  return header;
}

Packet::Kind read_transport(const Datagram& datagram, Packet& packet) {
  const Bytes bytes = datagram.captured;
  if (bytes[0] == wire::kCnpOpcode) return Packet::Kind::congestion;
  if (auto parsed = wire::parse_header(zero_padded<wire::kMaxHeaderSize>(bytes), packet.header);
      !parsed) {
    return parsed.error() == wire::ParseError::unknown_opcode ? Packet::Kind::unknown
                                                              : Packet::Kind::malformed;
  }
  const unsigned header_size = packet.traits().header_size;
  const unsigned padding = bytes[1] >> 4 & 3U;
  const unsigned overhead = header_size + padding + wire::kIcrcSize;
  if (datagram.size < overhead) return Packet::Kind::malformed;
  packet.size = static_cast<std::uint32_t>(datagram.size - overhead);
  packet.is_truncated = bytes.size() < header_size;
  return Packet::Kind::transport;
}

void read_management(Bytes payload, Packet& packet) {
  if (packet.size != wire::Mad::kSize || payload.size() < kMadIdentitySize) return;
  const auto mad = wire::Mad::parse(zero_padded<wire::Mad::kSize>(payload));
  if (!mad) return;
  packet.kind = Packet::Kind::management;
  packet.mad = std::make_unique<wire::Mad>(*mad);
  packet.is_truncated = payload.size() < wire::Mad::kSize;
}

}  // namespace

std::optional<Packet> decode(const Datagram& datagram) {
  if (datagram.captured.size() < wire::kBthSize) return std::nullopt;
  Packet packet{.source = datagram.source,
                .destination = datagram.destination,
                .is_ecn_marked = datagram.is_ecn_marked};
  packet.kind = read_transport(datagram, packet);
  if (packet.kind != Packet::Kind::transport) packet.header = parse_bth_only(datagram.captured);
  if (packet.is_datagram() && !packet.is_truncated &&
      packet.header.destination == wire::kManagementQpn)
    read_management(datagram.captured.subspan(packet.traits().header_size), packet);
  return packet;
}

}  // namespace verbena::trace
