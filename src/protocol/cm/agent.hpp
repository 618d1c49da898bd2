#pragma once

#include <map>
#include <set>

#include "protocol/cm/connection.hpp"

namespace verbena::cm {

/// The connection manager of one machine: what stands behind QP 1. It finds the connection that a
/// message is for, and keeps their timers. It has no socket or clock: after any call, empty the
/// outbox.
class Agent {
 public:
  /// Open, closing and in time-wait together. Requests beyond it are ignored, and their senders
  /// retry.
  static constexpr std::size_t kMaxConnections = 1U << 18;

  /// `seed` picks the first ID, so that a peer does not take a new connection for an old one.
  explicit Agent(std::uint32_t seed) : last_id_{seed} {}

  Outbox outbox;

  Handle connect(Instant now, const Message& request);
  /// Runs `action` on a connection that has not been released, and returns what it returns.
  template <class Action>
  auto with(Handle handle, Action action) {
    const Upkeep upkeep{*this, handle};
    return action(connections_.at(handle));
  }
  /// Every handle from connect() or from a request event must end here.
  void release(Instant now, Handle handle);

  /// The connection that a message is for, if there is one yet.
  std::optional<Handle> addressee(const Message& message) const;
  void handle(Instant now, const Message& message);
  void handle_timeouts(Instant now);
  Instant next_deadline() const { return timers_.empty() ? kNever : timers_.begin()->first; }

  std::size_t size() const { return connections_.size(); }
  /// Null once it has been released and has ended.
  const Connection* find(Handle handle) const;

 private:
  /// Who asked for a passive connection: their address, LID and ID.
  using Asker = std::tuple<Gid, std::uint16_t, std::uint32_t>;

  /// Keeps the timers and tables true across a change to one connection.
  class Upkeep {
   public:
    Upkeep(Agent& agent, Handle handle);
    Upkeep(const Upkeep&) = delete;
    Upkeep& operator=(const Upkeep&) = delete;
    ~Upkeep();

   private:
    Agent& agent_;
    Handle handle_;
  };

  Handle new_handle();

  void handle_stranger(const Message& message);

  std::map<Handle, Connection> connections_;
  std::map<Asker, Handle> askers_;
  std::set<std::pair<Instant, Handle>> timers_;
  std::uint32_t last_id_;
};

}  // namespace verbena::cm
