#pragma once

#include "fabric/daemon/ucma/port_table.hpp"
#include "fabric/daemon/ucma/tcp_calls.hpp"
#include "os/clock.hpp"
#include "protocol/cm/agent.hpp"

namespace verbena::ucma {

/// Joins ids to connections: starts and ends them, finds the listener for a request, and turns
/// what happens to a connection into its id's events.
class Switchboard {
 public:
  Switchboard(EventLoop& loop, WirePorts& wire);

  PortTable ports;
  TcpCalls calls;  ///< Does for iWARP ids what the rest of this class does for the others.

  /// Also destroys the ids of connect requests that a listener's program has not seen.
  void destroy(Identifier& id);

  /// Keeps the id's device, or for a wildcard every device, reachable over the wire.
  Result<> open_wire(Identifier& id);

  /// Has listeners listen on new addresses, and tells ids whose address or device has gone.
  void follow_devices(Session& session);
  void connect(Identifier& id);
  /// Runs `action(connection, now)`, which returns whether the connection's state allowed it.
  Result<> act(Identifier& id, const std::function<bool(cm::Connection&, Instant)>& action);

  void handle_message(const cm::Message& message);
  /// Runs the timers, and carries messages and events until none is left. Call after anything else.
  void settle();
  bool has_connections() const { return agent_.size() > 0; }
  Instant next_deadline() const;

 private:
  struct Refused {
    std::uint16_t reason;
  };

  /// Whose fault rules and capture a connection's messages go through.
  struct Party {
    std::shared_ptr<MessageTap> tap;
    std::string device;
    std::set<WirePorts::Lease> leases;
  };

  static Party party_of(const Identifier& id) {
    return {id.session.tap, id.device.port != nullptr ? id.device.port->name : ""};
  }
  Party party_of(std::optional<cm::CommId> comm_id) const;
  void pass(const Party& party, const cm::Message& message, faults::Direction direction,
            MessageTap::PacketSink& sink);
  void send(const cm::Message& message);
  void receive(const cm::Message& message);
  void handle_event(const cm::Event& event);
  void handle_request(cm::CommId comm_id, const cm::Message& message);
  tl::expected<void, Refused> offer_to_listener(cm::CommId comm_id, const cm::Message& message);

  WirePorts& wire_;
  cm::Agent agent_;
  std::map<cm::CommId, Identifier*> owners_;
  /// What is kept of ids that have gone, until their peers have been told.
  std::map<cm::CommId, Party> farewells_;
  std::set<std::shared_ptr<MessageTap>> holding_;  ///< Those that keep a message for later.
  MessageTap::PacketSink departures_{[this](const cm::Message& message) {
    message.route.is_wire ? wire_.send(message) : arrivals_.push_back(message);
  }};
  MessageTap::PacketSink entrance_{[this](const cm::Message& message) { receive(message); }};
  std::vector<cm::Message> arrivals_;
};

}  // namespace verbena::ucma
