#pragma once

#include <map>
#include <set>

#include "lab/trace/connection.hpp"
#include "lab/trace/wait.hpp"

namespace verbena::trace {

/// What one end has asked for and what has been answered, as far as an onlooker can tell.
class Ledger {
 public:
  struct Entry {
    Turn turn = Turn::in_order;
    bool is_new = true;  ///< The capture has no earlier packet with this PSN.
  };

  /// `mtu` says how many PSNs a read takes up. It is 0 while unknown.
  Entry enter_request(const Packet& packet, std::uint32_t mtu);
  Entry enter_response(const Packet& packet);

  std::optional<Wait> oldest_wait() const;

 private:
  /// A PSN that does not wrap, and so can be sorted.
  using Place = std::int64_t;
  struct Request {
    const Packet* packet;
    unsigned attempts = 0;
  };

  Place place_of(Psn psn) const;
  bool is_within_read(Place place, std::uint32_t mtu) const;
  Turn turn_of_request(const Packet& packet, Place place, bool is_new) const;
  std::optional<Place> oldest_due() const;
  void settle(const Packet& response, Place place);

  std::map<Place, Request> requests_;
  std::set<Place> responses_;      ///< Those that carry data. ACKs may repeat as they like.
  std::set<Place> acks_due_;       ///< Sends and writes, which any later answer settles.
  std::set<Place> responses_due_;  ///< Reads and atomics, which only their own response does.
  Place newest_ = 0;
  std::optional<Place> going_back_at_;  ///< The next place in a run of retransmissions.
  Place acknowledged_ = INT64_MIN;
  const Packet* nak_ = nullptr;  ///< The last answer, if it was a NAK and nothing has come of it.
  Duration quiet_since_{};
};

}  // namespace verbena::trace
