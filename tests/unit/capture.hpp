#pragma once

#include <pcap/pcap.h>

#include <filesystem>
#include <map>
#include <vector>

#include "protocol/wire/icrc.hpp"
#include "protocol/wire/network_header.hpp"

namespace verbena {

/// A RoCEv2 packet that Linux's Soft-RoCE sent.
struct CapturedPacket {
  wire::Flow flow;
  std::uint16_t identification;
  std::vector<std::uint8_t> datagram;

  Bytes transport() const { return Bytes{datagram}.first(datagram.size() - wire::kIcrcSize); }
};

inline std::vector<std::vector<std::uint8_t>> read_ip_packets(const std::string& name) {
  constexpr std::size_t kEthernetSize = 14;
  std::array<char, PCAP_ERRBUF_SIZE> error{};
  const std::unique_ptr<pcap_t, void (*)(pcap_t*)> file{
      pcap_open_offline((std::filesystem::path{CAPTURES} / name).c_str(), error.data()),
      pcap_close};
  std::vector<std::vector<std::uint8_t>> packets;
  pcap_pkthdr record{};
  while (const std::uint8_t* const frame = file ? pcap_next(file.get(), &record) : nullptr) {
    packets.emplace_back(frame + kEthernetSize, frame + record.caplen);
  }
  return packets;
}

/// What each end of a TCP connection over IPv4 sent, by its port.
inline std::map<std::uint16_t, std::vector<std::uint8_t>> read_tcp_streams(
    const std::string& name) {
  std::map<std::uint16_t, std::vector<std::uint8_t>> streams;
  for (const Bytes ip : read_ip_packets(name)) {
    const Bytes tcp =
        ip.first(Reader{ip.subspan(2)}.take<std::uint16_t>()).subspan(wire::kIpv4HeaderSize);
    std::ranges::copy(tcp.subspan(tcp[12] / 16U * 4),
                      std::back_inserter(streams[Reader{tcp}.take<std::uint16_t>()]));
  }
  return streams;
}

inline std::vector<CapturedPacket> read_capture(const std::string& name) {
  std::vector<CapturedPacket> packets;
  for (const Bytes ip : read_ip_packets(name)) {
    const bool is_ipv4 = ip[0] >> 4 == 4;
    const auto address = [&](std::size_t ipv4_at, std::size_t ipv6_at) {
      return is_ipv4 ? Gid::from_ipv4(Reader{ip.subspan(ipv4_at)}.take<std::uint32_t>())
                     : Gid::from_bytes(ip.subspan(ipv6_at).first<16>());
    };
    Reader udp{ip.subspan(is_ipv4 ? wire::kIpv4HeaderSize : wire::kGrhSize)};
    const auto source_port = udp.take<std::uint16_t>();
    if (udp.take<std::uint16_t>() != wire::kRocePort) continue;
    const Bytes payload = udp.take_bytes((udp.take<std::uint32_t>() >> 16) - wire::kUdpHeaderSize);
    packets.push_back({{address(12, 8), address(16, 24), source_port},
                       Reader{ip.subspan(4)}.take<std::uint16_t>(),
                       {payload.begin(), payload.end()}});
  }
  return packets;
}

}  // namespace verbena
