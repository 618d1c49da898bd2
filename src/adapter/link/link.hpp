#pragma once

#include "base/counters.hpp"
#include "base/time.hpp"
#include "protocol/wire/packet.hpp"

namespace verbena {

/// Takes what a link receives, and hears of what it loses.
class LinkListener {
 public:
  virtual ~LinkListener() = default;
  virtual void on_packet(const wire::Packet& packet) = 0;
  /// `address` is our end's. `explanation` is empty unless a person should be told.
  virtual void on_drop(const Gid& address, Counter reason, std::string_view explanation) = 0;
};

/// The way to one peer process, or to one multicast group. It lives as long as its link.
class Route {
 public:
  struct Traits {
    bool is_wire = false;
    std::uint32_t max_gso_bytes = 0;  ///< The longest GSO packet of packets it takes; 0 if none.
    std::uint64_t socket_bytes = 0;   ///< The buffer at the other end; 0 if has_room() guards it.
    Duration min_timeout{};
  };

  /// A plain acknowledgement may use room that other packets may not.
  enum class Need : std::uint8_t { any_packet, acknowledgement };

  virtual ~Route() = default;

  virtual Traits traits() const = 0;
  virtual bool has_room(Need /*need*/) { return true; }
  /// Copies the packet. It may not leave before flush().
  virtual void send(const wire::OutPacket& packet) = 0;
  virtual void flush() = 0;

  /// Names the latest packet sent.
  virtual std::uint32_t mark() const { return 0; }
  /// Whether the peer process is alive and has yet to deal with the marked packet.
  virtual bool is_peer_behind(std::uint32_t /*mark*/) const { return false; }
};

}  // namespace verbena
