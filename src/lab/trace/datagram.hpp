#pragma once

#include <optional>

#include "base/gid.hpp"

namespace verbena::trace {

/// The payload of a UDP datagram to RoCEv2's port.
struct Datagram {
  Gid source;
  Gid destination;
  bool is_ecn_marked = false;  ///< ECN says "congestion experienced".
  std::size_t size = 0;        ///< As the UDP header has it.
  Bytes captured;              ///< Less than `size` if the snap length cut it.
};

/// How the frames of a capture wrap their IP packets.
class LinkLayer {
 public:
  /// Takes one of libpcap's DLT_ values. Empty for a link type that we cannot read.
  static std::optional<LinkLayer> of(int link_type);

  /// Empty unless the frame holds RoCEv2.
  std::optional<Datagram> unwrap(Bytes frame) const;

 private:
  LinkLayer(unsigned header_size, unsigned ethertype_at)
      : header_size_{header_size}, ethertype_at_{ethertype_at} {}

  unsigned header_size_;  ///< 0 for raw IP, which has no EtherType either.
  unsigned ethertype_at_;
};

}  // namespace verbena::trace
