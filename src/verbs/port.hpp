#pragma once

#include <infiniband/verbs.h>

#include <optional>
#include <string>
#include <vector>

#include "base/envelope.hpp"
#include "base/result.hpp"

namespace verbena {

enum class LinkKind : std::uint8_t { roce, ib };

struct GidEntry {
  Gid gid;
  std::string interface;  ///< Empty on InfiniBand.
  unsigned interface_index = 0;
};

constexpr std::uint32_t mtu_bytes(ibv_mtu mtu) { return 128U << mtu; }

/// A device and its only port, which programs know as port 1.
struct Port {
  static constexpr std::uint8_t kNumber = 1;
  static constexpr std::uint8_t kLidMaskBits = 2;  ///< An InfiniBand port answers to four LIDs.
  static constexpr std::uint16_t kPathBits = (1U << kLidMaskBits) - 1;
  static constexpr std::uint16_t kFirstMulticastLid = 0xC000;
  static constexpr std::uint16_t kFullMember = 0x8000;

  std::string name;
  unsigned index = 0;
  LinkKind kind = LinkKind::roce;
  std::uint64_t guid = 0;
  std::uint16_t lid = 0;
  std::vector<GidEntry> gids;
  std::vector<std::uint16_t> pkeys{0xFFFF};
  ibv_mtu mtu = IBV_MTU_4096;
  bool is_up = true;
  std::string netdev;  ///< The interface on which it speaks RoCEv2; empty if there is none.
  bool wire_only = false;
  std::vector<Gid> machine_addresses;

  const GidEntry* find_gid(const Gid& gid) const;

  /// Whether packets to this address go through shared memory.
  bool is_local(const Gid& destination) const;

  /// Whether a unicast packet is addressed to this port.
  bool is_addressed_by(const Envelope& envelope) const;

  /// Checks an address vector, and returns what will head the packets sent along it.
  Result<Envelope> envelope_for(const ibv_ah_attr& path) const;
};

Result<> check_port_number(std::uint32_t number);

/// Two P_Keys match if they name one partition and at least one is a full member of it.
constexpr bool pkeys_match(std::uint16_t a, std::uint16_t b) {
  return ((a ^ b) & ~Port::kFullMember) == 0 && ((a | b) & Port::kFullMember) != 0;
}

/// Where an envelope leads, for a person: an address or a LID.
std::string destination_of(const Envelope& envelope);

}  // namespace verbena
