#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <optional>
#include <string>

#include "base/bytes.hpp"

namespace verbena {

/// A port's global address. In RoCEv2 it is an IPv6 address, or an IPv4 one as ::ffff:a.b.c.d.
struct Gid {
  std::array<std::uint8_t, 16> bytes{};

  static constexpr Gid from_bytes(std::span<const std::uint8_t, 16> raw) {
    Gid gid;
    std::ranges::copy(raw, gid.bytes.begin());
    return gid;
  }
  static constexpr Gid from_ipv4(std::uint32_t address) {
    Gid gid;
    gid.bytes[10] = gid.bytes[11] = 0xFF;
    for (unsigned i = 0; i < 4; ++i)
      gid.bytes[15 - i] = static_cast<std::uint8_t>(address >> 8 * i);
    return gid;
  }

  /// The last four bytes, in host order.
  std::uint32_t ipv4() const { return Reader{Bytes{bytes}.last(4)}.take<std::uint32_t>(); }

  bool is_zero() const { return *this == Gid{}; }
  bool is_ipv4() const { return *this == from_ipv4(ipv4()); }
  bool is_multicast() const { return is_ipv4() ? bytes[12] >> 4 == 0xE : bytes[0] == 0xFF; }
  bool is_link_local() const { return bytes[0] == 0xFE && (bytes[1] & 0xC0) == 0x80; }
  bool is_loopback() const {
    return is_ipv4() ? bytes[12] == 127
                     : *this == Gid{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
  }

  bool operator==(const Gid& other) const {
    return std::memcmp(bytes.data(), other.bytes.data(), bytes.size()) == 0;
  }
  auto operator<=>(const Gid&) const = default;
};

/// As people write addresses: 192.0.2.1 or fe80::1.
std::string to_string(const Gid& gid);
std::optional<Gid> parse_address(const std::string& written);

}  // namespace verbena
