#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <list>
#include <map>
#include <set>

#include "fabric/daemon/ucma/message_tap.hpp"
#include "fabric/daemon/wire_ports.hpp"
#include "protocol/cm/connection.hpp"
#include "protocol/cm/params.hpp"
#include "protocol/verbs/port.hpp"

/// What the kernel's rdma_ucm and rdma_cm modules do for librdmacm.
namespace verbena::ucma {

/// The kernel's numbers, which its headers keep to themselves.
enum class EventType : std::uint32_t {
  address_resolved,
  address_error,
  route_resolved,
  route_error,
  connect_request,
  connect_response,
  connect_error,
  unreachable,
  rejected,
  established,
  disconnected,
  device_removal,
  multicast_join,
  multicast_error,
  address_change,
  time_wait_exit,
};

class Channel;
struct Session;

/// A device, and the path from it to the other end.
struct Binding {
  const Port* port = nullptr;
  AddressVector path;

  unsigned interface() const { return port->interface_of(path.source); }
  cm::Route route() const { return {path, !port->is_local(path.destination)}; }
};

/// Some servers call for their client and only then listen. They win that race on a card, where the
/// client takes milliseconds to make its queue pair.
inline constexpr Duration kPatienceForListener = 700ms;

/// An rdma_cm_id.
struct Identifier {
  enum class State : std::uint8_t { idle, bound, resolved, routed, listening, connecting };

  Session& session;
  Channel* channel;
  std::uint32_t handle;
  std::uint64_t uid;  ///< The program's name for it. Zero on the passive side until it is accepted.
  std::uint16_t port_space;
  cm::Transport transport;

  State state = State::idle;
  cm::Endpoint source;
  cm::Endpoint destination;
  Binding device;
  Instant bound_at;
  std::set<WirePorts::Lease> leases;
  std::uint32_t events_reported = 0;

  // Options
  bool reuses_address = false;
  std::optional<bool> is_one_family;
  std::optional<std::uint8_t> traffic_class;
  std::optional<std::uint8_t> ack_timeout;
  std::uint32_t backlog_left = 0;

  // Once it is connecting
  std::optional<cm::CommId> connection;
  bool is_passive = false;
  Instant asked_at;  ///< When the active side called rdma_connect.
  cm::ConnectRequest request;
  cm::ConnectionParams ours;
  std::optional<cm::ConnectionParams> theirs;

  bool has_lost_address = false;
  bool has_lost_device = false;

  bool is_iwarp() const;
  /// Whether to ask again on hearing that nobody listens. A server that has one connection with us
  /// may listen for the next only as we ask for it.
  bool expects_listener(Instant now) const;
  /// An IPv6 socket address also takes IPv4 unless it is told not to.
  bool takes_only_its_family() const { return is_one_family.value_or(source.address.is_ipv4()); }
};

/// An id's membership of a multicast group.
struct Membership {
  Identifier* owner;
  std::uint32_t events_reported = 0;
};

struct PendingEvent {
  rdma_ucm_event_resp response{};
  Identifier* owner;  ///< Whose events_reported it counts in, unless...
  Membership* membership = nullptr;
  Identifier* newcomer = nullptr;  ///< The id that a connect request brings.
  std::string explanation;
};

/// An event channel. The program polls its end of a socket, which holds one byte while events wait.
/// Only the program can take that byte away, so the answer to its command tells it when to.
class Channel {
 public:
  Channel(EventLoop& loop, os::Descriptor socket, std::function<void()> on_close)
      : socket_{loop, std::move(socket), std::move(on_close)} {}

  void push(PendingEvent event);
  std::optional<PendingEvent> pop();
  /// Takes out the events that match, in order.
  template <class Match>
  std::list<PendingEvent> extract(Match match) {
    std::list<PendingEvent> taken;
    for (auto event = events_.begin(); event != events_.end();) {
      const auto here = event++;
      if (match(*here)) taken.splice(taken.end(), events_, here);
    }
    return taken;
  }
  /// Whether the program must now take the byte. It says so only once.
  bool has_run_dry();

 private:
  std::list<PendingEvent> events_;
  Watched socket_;
  bool is_signaled_ = false;
};

/// Numbers that are small and reused, since librdmacm's table of them has 16 bits.
class SmallNumbers {
 public:
  static constexpr std::uint32_t kCount = 1U << 16;

  std::optional<std::uint32_t> take();
  void give_back(std::uint32_t number) { spare_.push_back(number); }

 private:
  std::uint32_t next_ = 0;
  std::vector<std::uint32_t> spare_;
};

/// One process's dealings with the connection manager.
struct Session {
  std::span<const Port> ports;
  std::shared_ptr<MessageTap> tap;
  std::map<std::uint32_t, Channel> channels;
  SmallNumbers numbers;
  std::map<std::uint32_t, Identifier> identifiers;
  std::map<std::uint32_t, Membership> memberships;
};

inline bool Identifier::is_iwarp() const { return session.ports[0].is_iwarp(); }

Result<Identifier*> create_identifier(Session& session, Channel& channel, std::uint64_t uid,
                                      std::uint16_t port_space, cm::Transport transport);

/// `mend` says what to do if it is in another.
Result<> expect_state(const Identifier& id, Identifier::State state, std::string_view mend);

}  // namespace verbena::ucma
