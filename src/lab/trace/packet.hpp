#pragma once

#include <memory>

#include "lab/trace/datagram.hpp"
#include "protocol/wire/mad.hpp"
#include "protocol/wire/packet.hpp"

namespace verbena::trace {

/// What is kept of a captured packet: everything but its payload.
struct Packet {
  enum class Kind : std::uint8_t {
    transport,   ///< A request or a response.
    management,  ///< A connection manager's message.
    congestion,  ///< A CNP.
    unknown,     ///< Its opcode is none of ours. Of this and the next, only the BTH is known.
    malformed,
  };

  Duration time{};          ///< Since the first packet.
  std::uint64_t frame = 0;  ///< Its number in the file, as Wireshark counts.
  Gid source;
  Gid destination;
  wire::Header header;
  std::uint32_t size = 0;  ///< Of the payload.
  Kind kind = Kind::transport;
  bool is_ecn_marked = false;  ///< ECN says "congestion experienced".
  bool is_truncated = false;   ///< The snap length cut off header fields, which read as zero.
  std::unique_ptr<wire::Mad> mad;
  std::string comment;  ///< Already printable.

  const wire::OpcodeTraits& traits() const { return header.traits(); }
  bool is_request() const { return kind == Kind::transport && !traits().is_response(); }
  bool is_response() const { return kind == Kind::transport && traits().is_response(); }
  bool is_datagram() const { return kind == Kind::transport && traits().deth; }
  bool is_reliable() const {
    return kind == Kind::transport &&
           (traits().service == wire::Service::rc || traits().service == wire::Service::xrc);
  }
  bool is_nak() const {
    return is_response() && header.syndrome.kind() != wire::Syndrome::Kind::ack;
  }
  bool is_rnr_nak() const {
    return is_response() && header.syndrome.kind() == wire::Syndrome::Kind::rnr_nak;
  }
  /// Whether it is a NAK that puts the requester into the error state.
  bool is_fatal_nak() const {
    return is_nak() && !is_rnr_nak() && header.syndrome.nak_code() != wire::Nak::sequence;
  }

  // What a fault rule has done to it.
  bool is_lost() const {
    return comment.starts_with("dropped") || comment.starts_with("corrupted");
  }
  bool is_duplicated() const { return comment.starts_with("duplicated"); }
  bool is_delayed() const {
    return comment.starts_with("delayed") || comment.starts_with("reordered");
  }
};

/// Empty if there is not even a whole BTH.
std::optional<Packet> decode(const Datagram& datagram);

}  // namespace verbena::trace
