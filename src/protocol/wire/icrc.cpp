#include "protocol/wire/icrc.hpp"

#include <endian.h>

#include "protocol/wire/crc32.hpp"
#include "protocol/wire/network_header.hpp"
#include "protocol/wire/opcode.hpp"

namespace verbena::wire {
namespace {

using std::uint16_t;
using std::uint32_t;

constexpr unsigned kMaxTransportSize = kMaxHeaderSize + 4096;
constexpr unsigned kRouteHeaderSize = 8;  // Ones stand in for InfiniBand's local route header.

/// The CRC of the packet, with every header field that a router may change set to ones.
uint32_t compute(const Flow& flow, uint16_t identification, Bytes transport) {
  const AddressVector masked{.source = flow.source,
                             .destination = flow.destination,
                             .flow_label = ~0U,
                             .traffic_class = 0xFF,
                             .hop_limit = 0xFF};
  const std::size_t udp_size = kUdpHeaderSize + transport.size() + kIcrcSize;

  alignas(16) std::array<std::uint8_t, kRouteHeaderSize + kGrhSize + kUdpHeaderSize + kBthSize>
      headers;
  headers.fill(0xFF);
  const MutableBytes ip = MutableBytes{headers}.subspan(kRouteHeaderSize);
  const unsigned ip_size = flow.source.is_ipv4() ? kIpv4HeaderSize : kGrhSize;
  if (flow.source.is_ipv4()) {
    encode_ipv4(masked, identification, udp_size, ip);
    ip[10] = ip[11] = 0xFF;  // The checksum.
  } else {
    encode_grh(masked, udp_size, ip);
  }
  Writer rest{ip.subspan(ip_size)};
  rest.put<uint16_t>(flow.source_port);
  rest.put<uint16_t>(kRocePort);
  rest.put<uint16_t>(static_cast<uint16_t>(udp_size));
  rest.put<uint16_t>(0xFFFF);
  rest.put_bytes(transport.first(kBthSize));
  ip[ip_size + kUdpHeaderSize + 4] = 0xFF;  // The BTH's congestion bits.

  const std::size_t headers_size = kRouteHeaderSize + ip_size + kUdpHeaderSize + kBthSize;
  return extend_crc32(extend_crc32(0, Bytes{headers}.first(headers_size)),
                      transport.subspan(kBthSize));
}

// A CRC is linear: changing the Identification changes the CRC by that change times x^n, where n
// counts the bits from the field to the end. Dividing by x^n therefore recovers the change.

/// x^-n for each size of transport, in words.
constexpr auto kInversePowers = [] {
  constexpr unsigned kBytesBeforeBth = kIpv4HeaderSize - 4 + kUdpHeaderSize;
  std::array<uint32_t, kMaxTransportSize / 4 + 1> table{};
  uint32_t power = modular::kOne;
  for (unsigned bit = 0; bit < kBytesBeforeBth * 8; ++bit) power = modular::over_x(power);
  for (uint32_t& entry : table) {
    entry = power;
    for (unsigned bit = 0; bit < 32; ++bit) power = modular::over_x(power);
  }
  return table;
}();

}  // namespace

void write_icrc(const Flow& flow, uint16_t identification, MutableBytes datagram) {
  const MutableBytes transport = datagram.first(datagram.size() - kIcrcSize);
  const uint32_t icrc = htole32(compute(flow, identification, transport));
  std::memcpy(datagram.last(kIcrcSize).data(), &icrc, kIcrcSize);
}

bool has_valid_icrc(const Flow& flow, Bytes datagram) {
  const std::size_t size = datagram.size();
  if (size < kBthSize + kIcrcSize || size > kMaxTransportSize + kIcrcSize || size % 4 != 0) {
    return false;
  }
  const Bytes transport = datagram.first(size - kIcrcSize);
  uint32_t received = 0;
  std::memcpy(&received, datagram.last(kIcrcSize).data(), kIcrcSize);
  const uint32_t difference = le32toh(received) ^ compute(flow, 0, transport);
  if (difference == 0) return true;
  return flow.source.is_ipv4() &&
         modular::multiply(difference, kInversePowers[transport.size() / 4]) <= 0xFFFF;
}

}  // namespace verbena::wire
