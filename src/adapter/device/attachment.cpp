#include "adapter/device/attachment.hpp"

#include "lab/capture/file.hpp"
#include "os/process.hpp"

namespace verbena {
namespace {

LocalAddress source_of(const Port& port, const Envelope& envelope) {
  return {envelope.source, port.interface_of(envelope.source)};
}

/// On a loopback interface every member of a group is local, and shared memory reaches them all.
bool multicasts_on_wire(const Port& port) {
  return port.wire_only || (!port.netdev.empty() && !port.gids[0].gid.is_loopback());
}

}  // namespace

struct Attachment::Parts {
  std::span<const Port> ports;
  Notices& notices;
  control::Client daemon;
  Slot slot;
  LocalLink::Endpoint endpoint;
  os::Mapped<control::Tally> tally;
  os::Mapped<control::Board> board;
  faults::Injector& injector;
  std::unique_ptr<faults::Recorder> recorder;
};

Result<std::unique_ptr<Attachment>> Attachment::create(const Settings& settings,
                                                       std::span<const Port> ports,
                                                       Notices& notices,
                                                       faults::Injector& injector) {
  VERBENA_TRY(endpoint, LocalLink::Endpoint::create());
  VERBENA_TRY(tally_file, control::Tally::create());
  VERBENA_TRY(tally, os::map<control::Tally>(tally_file.get()));
  for (const Port& port : ports) tally->ports[port.index].device = {port.name};
  VERBENA_TRY(board_file, os::make_sealed_memory("verbena-board", sizeof(control::Board)));
  VERBENA_TRY(board, os::map<control::Board>(board_file.get()));

  VERBENA_TRY(joined,
              control::Client::open(settings.fabric,
                                    {.ask = control::Ask::join, .text = {settings.to_lines()}},
                                    std::array{endpoint.file.get(), endpoint.doorbell.fd(),
                                               board_file.get(), tally_file.get()}));
  auto& [daemon, answer] = joined;
  std::unique_ptr<faults::Recorder> recorder;
  if (!settings.capture.empty()) {
    VERBENA_TRY(inlet, daemon.open_capture(settings.capture));
    recorder = std::make_unique<capture::Feed>(std::move(inlet));
  }
  std::unique_ptr<Attachment> attachment{new Attachment{
      {ports, notices, std::move(daemon), static_cast<Slot>(answer.reply.number),
       std::move(endpoint), std::move(tally), std::move(board), injector, std::move(recorder)}}};

  if (settings.link == LinkKind::iwarp) {
    VERBENA_TRY(epoll, os::make_epoll());
    attachment->streams_ = std::make_unique<Streams>(std::move(epoll));
  } else if (std::ranges::any_of(ports, [](const Port& port) { return !port.netdev.empty(); })) {
    VERBENA_TRY(epoll, os::make_epoll());
    LinkListener& listener = *attachment;
    attachment->wire_ = std::make_unique<UdpLink>(listener, settings.wire, std::move(epoll));
  }
  return attachment;
}

Attachment::Attachment(Parts parts)
    : ports_{parts.ports},
      notices_{parts.notices},
      daemon_{std::move(parts.daemon)},
      tally_{std::move(parts.tally)},
      local_{std::move(parts.endpoint), parts.slot, daemon_, *this},
      dispatcher_{parts.slot, os::random_number(), *this},
      reporter_{std::move(parts.board), parts.slot, daemon_, dispatcher_},
      interceptor_{parts.injector, dispatcher_, arrivals_, std::move(parts.recorder)} {}

Result<> Attachment::open_port(const Port& port) {
  if (port.netdev.empty() || !wire_) return {};
  open_ports_.set(port.index);
  for (const GidEntry& entry : port.gids) {
    if (entry.gid.is_zero() || wire_->receives_for(entry.gid)) continue;
    auto socket = daemon_.borrow_socket({entry.gid, entry.interface_index});
    VERBENA_CHECK(socket);
    VERBENA_CHECK(wire_->add_inlet({std::move(*socket), entry.gid, entry.gid}));
  }
  return {};
}

void Attachment::follow(const Port& before, const Port& port) {
  if (streams_ && port.is_up && !before.is_up) streams_->resume();
  if (!open_ports_[port.index]) return;
  for (const GidEntry& entry : before.gids) {
    if (port.find_gid(entry.gid) == nullptr) wire_->remove_inlets(entry.gid);
  }
  if (const auto opened = open_port(port); !opened)
    notices_.explain("{} cannot receive on a new address: {}", port.name, opened.error().reason);
}

void Attachment::close_ports() {
  if (!wire_) return;
  for (const Port& port : ports_) {
    for (const GidEntry& entry : port.gids) wire_->remove_inlets(entry.gid);
  }
}

// Queue pairs

Result<> Attachment::add(QueuePair& qp) {
  qp.witness = &reporter_;
  return dispatcher_.add(qp, counters(qp.port));
}

void Attachment::follow_rules() {
  is_intercepting_ = interceptor_.is_needed();
  dispatcher_.set_detour(is_intercepting_ ? &interceptor_ : nullptr);
}

void Attachment::transmit(QueuePair& qp, Instant now) {
  if (streams_) return streams_->review(qp);
  dispatcher_.review(qp);
  dispatcher_.transmit(now, Dispatcher::Acks::send);
}

void Attachment::remove(QueuePair& qp) {
  if (streams_) streams_->remove(qp);
  dispatcher_.remove(qp);
}

// Routes

Result<> check_reachable(const Port& port, const Envelope& envelope) {
  const Gid& to = envelope.destination;
  if (to.is_multicast() || port.is_local(to)) return {};
  if (port.netdev.empty()) {
    return refuse(ENETUNREACH,
                  "{} is not an address of this machine; to reach others, attach the "
                  "device to an interface with --netdev",
                  to_string(to));
  }
  VERBENA_CHECK(os::find_route(envelope.source, to, source_of(port, envelope).interface));
  return {};
}

Route& Attachment::route(const Port& port, const Envelope& envelope, Qpn destination) {
  const Gid& to = envelope.destination;
  const Slot slot = slot_of(destination);
  if (!to.is_multicast()) {
    if (port.is_local(to) || !wire_) return local_.route_to(slot);
    return wire_->route(source_of(port, envelope), to, slot);
  }
  Route* const beyond = multicasts_on_wire(port)
                            ? &wire_->route(source_of(port, envelope),
                                            ip_group_for(to, envelope.source.is_ipv4()), slot)
                            : nullptr;
  return port.wire_only ? *beyond : local_.route_to_group(to, beyond);
}

// Multicast

Result<> Attachment::attach_to_group(QueuePair& qp, const Gid& group) {
  auto& groups = dispatcher_.groups;
  if (!groups.contains(group)) {
    if (groups.size() == limits::kMulticastGroups) {
      return refuse(ENOMEM, "a process can be in {} groups; detach from some", groups.size());
    }
    if (auto joined = join_group(qp.port, group); !joined) {
      leave_group(group);
      return joined;
    }
  }
  std::vector<QueuePair*>& members = groups[group];
  if (std::ranges::count(members, &qp) > 0) return {};
  if (members.size() == limits::kQueuePairsInGroup) {
    return refuse(ENOMEM, "a group takes {} QPs of a process; detach some", members.size());
  }
  members.push_back(&qp);
  return {};
}

Result<> Attachment::detach_from_group(QueuePair& qp, const Gid& group) {
  const auto found = dispatcher_.groups.find(group);
  if (found == dispatcher_.groups.end() || std::erase(found->second, &qp) == 0) {
    return refuse(EINVAL, "QP {:#x} is not attached to {}", qp.number, to_string(group));
  }
  if (found->second.empty()) {
    dispatcher_.groups.erase(found);
    leave_group(group);
  }
  return {};
}

Result<> Attachment::join_group(const Port& port, const Gid& group) {
  if (multicasts_on_wire(port)) {
    // Senders may use either version of IP. The one that the port prefers has to work.
    const bool prefers_ipv4 = port.gids[0].gid.is_ipv4();
    for (const bool over_ipv4 : {prefers_ipv4, !prefers_ipv4}) {
      const Gid address = ip_group_for(group, over_ipv4);
      if (over_ipv4 != prefers_ipv4 && group.is_ipv4()) break;
      auto joined = open_group_socket(address, port.gids[0].interface_index)
                        .and_then([&](os::Descriptor socket) {
                          return wire_->add_inlet({std::move(socket), address, group});
                        });
      if (over_ipv4 == prefers_ipv4) VERBENA_CHECK(joined);
    }
  }
  return daemon_.enlist(control::Client::group_name(group));
}

void Attachment::leave_group(const Gid& group) {
  if (wire_) wire_->remove_inlets(group);
  daemon_.withdraw(control::Client::group_name(group));
}

// Progress

Progress Attachment::step(Instant now, bool is_spinning, Dispatcher::Acks acks) {
  now_ = now;
  progress_ = {};
  if (streams_) streams_->step(now, progress_);
  local_.receive();
  if (wire_) {
    is_reading_wire_ = true;
    wire_->receive(!is_spinning);
    is_reading_wire_ = false;
  }
  interceptor_.release(now);
  dispatcher_.handle_timeouts(now);
  if (dispatcher_.transmit(now, acks)) progress_.has_worked = true;
  local_.finish_batch();
  return progress_;
}

void Attachment::on_packet(const wire::Packet& packet) {
  progress_.has_worked = true;
  if (is_reading_wire_) ++counters_at(packet.envelope->destination)[Counter::wire_packets_received];
  is_intercepting_ ? interceptor_.receive(now_, packet) : deliver(packet);
}

void Attachment::deliver(const wire::Packet& packet) {
  if (packet.header.traits().is_one_sided()) progress_.served_one_sided = true;
  if (!dispatcher_.handle_packet(now_, packet)) {
    on_drop(packet.envelope->destination, Counter::dropped_unknown_qp, {});
  }
}

void Attachment::on_drop(const Gid& address, Counter reason, std::string_view explanation) {
  ++counters_at(address)[reason];
  if (!explanation.empty()) notices_.explain("{}", explanation);
}

/// The counters of the port that has an address, or else of the first.
Counters& Attachment::counters_at(const Gid& address) {
  const auto port = std::ranges::find_if(
      ports_, [&](const Port& each) { return each.find_gid(address) != nullptr; });
  return counters(port != ports_.end() ? *port : ports_[0]);
}

}  // namespace verbena
