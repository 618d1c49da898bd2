#include "protocol/wire/network_header.hpp"

namespace verbena::wire {
namespace {

using std::uint16_t;
using std::uint32_t;
using std::uint8_t;

constexpr uint8_t kIpv4WithoutOptions = 0x45;
constexpr uint16_t kDontFragment = 0x4000;
constexpr unsigned kIpv4ChecksumOffset = 10;
constexpr uint8_t kNextHeaderUdp = 17;
constexpr uint8_t kNextHeaderBth = 0x1B;

AddressVector parse_ipv4(Bytes header) {
  Reader addresses{header.last(8)};
  return {.source = Gid::from_ipv4(addresses.take<uint32_t>()),
          .destination = Gid::from_ipv4(addresses.take<uint32_t>()),
          .traffic_class = header[1],
          .hop_limit = header[8]};
}

AddressVector parse_grh(std::span<const uint8_t, kGrhSize> header) {
  const auto word = Reader{header}.take<uint32_t>();
  return {.source = Gid::from_bytes(header.subspan<8, 16>()),
          .destination = Gid::from_bytes(header.last<16>()),
          .flow_label = word & kFlowLabelMask,
          .traffic_class = static_cast<uint8_t>(word >> 20),
          .hop_limit = header[7]};
}

}  // namespace

uint16_t internet_checksum(Bytes words) {
  Reader in{words};
  uint32_t sum = 0;
  for (std::size_t word = 0; word < words.size() / 2; ++word) sum += in.take<uint16_t>();
  while (sum > 0xFFFF) sum = (sum & 0xFFFF) + (sum >> 16);
  return static_cast<uint16_t>(~sum);
}

void encode_ipv4(const AddressVector& av, uint16_t identification, std::size_t udp_size,
                 MutableBytes out) {
  Writer writer{out};
  writer.put<uint8_t>(kIpv4WithoutOptions);
  writer.put<uint8_t>(av.traffic_class);
  writer.put<uint16_t>(static_cast<uint16_t>(kIpv4HeaderSize + udp_size));
  writer.put<uint16_t>(identification);
  writer.put<uint16_t>(kDontFragment);
  writer.put<uint8_t>(av.hop_limit);
  writer.put<uint8_t>(kNextHeaderUdp);
  writer.put<uint16_t>(0);
  writer.put<uint32_t>(av.source.ipv4());
  writer.put<uint32_t>(av.destination.ipv4());
}

void encode_grh(const AddressVector& av, std::size_t payload_size, MutableBytes out) {
  Writer writer{out};
  writer.put<uint32_t>(6U << 28 | uint32_t{av.traffic_class} << 20 |
                       (av.flow_label & kFlowLabelMask));
  writer.put<uint16_t>(static_cast<uint16_t>(payload_size));
  writer.put<uint8_t>(av.source_lid != 0 ? kNextHeaderBth : kNextHeaderUdp);
  writer.put<uint8_t>(av.hop_limit);
  writer.put_bytes(av.source.bytes);
  writer.put_bytes(av.destination.bytes);
}

GrhBuffer grh_buffer(const AddressVector& av, std::size_t transport_size) {
  GrhBuffer prefix{};
  const bool is_roce = av.source_lid == 0;
  const std::size_t size = (is_roce ? kUdpHeaderSize : 0) + transport_size + kIcrcSize;
  if (is_roce && av.destination.is_ipv4()) {
    const MutableBytes header = MutableBytes{prefix}.last(kIpv4HeaderSize);
    encode_ipv4(av, 0, size, header);
    Writer{header.subspan(kIpv4ChecksumOffset)}.put<uint16_t>(internet_checksum(header));
  } else {
    encode_grh(av, size, prefix);
  }
  return prefix;
}

std::optional<AddressVector> parse_prefix(std::span<const uint8_t, kGrhSize> prefix) {
  const Bytes ipv4 = prefix.last<kIpv4HeaderSize>();
  if (ipv4[0] == kIpv4WithoutOptions && internet_checksum(ipv4) == 0) return parse_ipv4(ipv4);
  if (prefix[0] >> 4 == 6) return parse_grh(prefix);
  return std::nullopt;
}

Gid ip_group_for(const Gid& multicast_gid, bool over_ipv4) {
  const Gid tail = Gid::from_ipv4(multicast_gid.ipv4());
  const bool embeds_ipv4 =
      tail.is_multicast() && multicast_gid.bytes[10] == 0xFF && multicast_gid.bytes[11] == 0xFF;
  if (embeds_ipv4 && (over_ipv4 || multicast_gid.is_ipv4())) return tail;
  if (!over_ipv4) return multicast_gid;
  return Gid::from_ipv4(239U << 24 |
                        static_cast<std::uint32_t>(stable_hash(multicast_gid.bytes) >> 40));
}

}  // namespace verbena::wire
