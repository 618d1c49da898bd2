#pragma once

#include <map>
#include <memory>
#include <queue>
#include <unordered_map>

#include "adapter/link/link.hpp"
#include "base/round_robin.hpp"
#include "protocol/transport/queue_pair.hpp"

namespace verbena {

/// Chooses the link for a destination.
class Router {
 public:
  virtual ~Router() = default;
  virtual Route& route(const Port& port, const AddressVector& av, Qpn destination) = 0;
};

/// Stands between queue pairs and their routes, while there are fault rules or a capture.
class PacketFilter {
 public:
  virtual ~PacketFilter() = default;
  virtual bool has_room() const = 0;
  virtual void send(Instant now, QpContext& qp, Route& route, const wire::OutPacket& packet) = 0;
};

/// Moves packets between the queue pairs of one process and its links, and keeps their timers.
/// An idle queue pair costs it nothing. It does no I/O of its own, so the simulator runs it too.
/// The engine's lock guards it.
class Scheduler {
 public:
  /// On the wire an acknowledgement costs a system call, unless it waits to go with a reply.
  enum class Acks : std::uint8_t { send, may_wait_once };

  /// `seed` picks the first QP number.
  Scheduler(Slot slot, std::uint32_t seed, Router& router);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  /// Gives the queue pair its number.
  Result<> add(QueuePair& qp, Counters& port_counters);
  void remove(QueuePair& qp);
  bool has(const QueuePair& qp) const;
  /// Null if there is none with this number.
  QueuePair* queue_pair(Qpn qpn) const;
  std::vector<QueuePair*> queue_pairs() const;

  /// The queue pairs of this process in each multicast group.
  std::map<Gid, std::vector<QueuePair*>> groups;

  /// Null for none. A detour sees packets as a wire would carry them, and so never a GSO packet.
  void set_filter(PacketFilter* filter);

  /// Call after posting to a queue pair or changing it.
  void review(QueuePair& qp);
  /// False if no queue pair has the packet's number.
  bool handle_packet(Instant now, const wire::Packet& packet);
  void handle_timeouts(Instant now);
  /// Sends a batch on each route that has something to send. Returns whether anything went.
  bool transmit(Instant now, Acks acks);

  /// When to call handle_timeouts() and transmit() again, if no packet comes first.
  Instant next_deadline() const;
  /// Whether a peer is owed something that has not been sent.
  bool owes_responses() const;
  /// Whether more than completions hangs on the next acknowledgement.
  bool has_stalled_senders() const { return stalled_senders_ > 0; }

 private:
  struct Seat;

  /// Kinds of packet wait apart, so that what holds one back does not hold back the others.
  enum Traffic : std::uint8_t { kRequests, kAnswers, kDatagrams, kAcks, kTrafficKinds };

  /// A route, and the queue pairs that wait to send on it.
  struct Lane {
    Lane(Route& way, Congestion algorithm);

    Route& route;
    bool is_wire;
    SendWindow window;
    std::array<RoundRobin<Seat>, kTrafficKinds> lines;
    ListHook<Lane> place{this};
    unsigned first_served = 0;
    Instant full_since = kNever;
    bool has_held_acks = false;
  };

  /// One half of a queue pair, as it waits in a lane.
  struct Ticket {
    explicit Ticket(Seat* seat) : place{seat} {}
    ListHook<Seat> place;
    const IntrusiveList<Seat>* line = nullptr;
    Pacer pacer;  ///< For its static rate and rate limit.
    bool is_paused = false;
  };

  struct Seat {
    explicit Seat(QueuePair& queue_pair) : qp{queue_pair} {}

    QueuePair& qp;
    Ticket sender{this};
    Ticket receiver{this};
    Lane* lane = nullptr;  ///< The one last looked up, for...
    AddressVector route_av;
    Slot lane_slot = 0;
    std::uint32_t rate_limit = 0;
    bool is_stalled = false;
    std::uint32_t mark = 0;  ///< Of its latest request.
    Instant timer = kNever;  ///< Its entry in `timers_`. An entry that is early is put back later.
  };

  using Timer = std::pair<Instant, Qpn>;

  Seat* find(Qpn qpn) const;
  void review(Seat& seat);
  Lane& lane_for(Seat& seat, Destination destination);
  void wait_in(Seat& seat, Destination destination, Traffic traffic, Ticket& ticket);

  std::uint64_t serve(Instant now, Lane& lane, Acks acks);
  std::uint64_t serve_line(Instant now, Lane& lane, Traffic traffic);
  std::optional<std::uint64_t> take_turn(Instant now, Lane& lane, Traffic traffic, Seat& seat);
  enum class Passage : std::uint8_t { open, closed, discard };
  void send(Instant now, Lane& lane, Seat& seat, Passage way, bool is_sender);
  void pace(Instant now, Seat& seat, bool is_sender);
  Passage passage(Instant now, Lane& lane, Traffic traffic);

  Slot slot_;
  Router& router_;
  PacketFilter* filter_ = nullptr;
  std::unordered_map<const Route*, Lane> lanes_;
  IntrusiveList<Lane> ready_;
  IntrusiveList<Lane> unfinished_;  ///< Served, with more to send at the next call.
  Instant retry_at_ = kNever;
  std::vector<std::unique_ptr<Seat>> seats_;
  std::uint32_t seats_taken_ = 0;
  std::uint32_t next_seat_;
  int stalled_senders_ = 0;
  std::uint32_t ever_added_ = 0;
  std::priority_queue<Timer, std::vector<Timer>, std::greater<>> timers_;
  wire::OutPacket packet_;
};

}  // namespace verbena
