#include "adapter/device/attachment.hpp"

#include "lab/capture/file.hpp"
#include "os/process.hpp"

namespace verbena {
namespace {

LocalAddress source_of(const Port& port, const AddressVector& av) {
  return {av.source, port.interface_of(av.source)};
}

/// On a loopback interface every member of a group is local, and shared memory reaches them all.
bool multicasts_on_wire(const Port& port) {
  return port.wire_only || (!port.netdev.empty() && !port.gids[0].gid.is_loopback());
}

}  // namespace

struct Attachment::Parts {
  std::span<const Port> ports;
  Notifier& notifier;
  control::Client daemon;
  Slot slot;
  LocalLink::Endpoint endpoint;
  os::Mapped<control::SharedCounters> shared_counters;
  os::Mapped<control::ControlPage> control_page;
  faults::Injector& injector;
  std::unique_ptr<faults::Recorder> recorder;
};

Result<std::unique_ptr<Attachment>> Attachment::create(const Settings& settings,
                                                       std::span<const Port> ports,
                                                       Notifier& notifier,
                                                       faults::Injector& injector) {
  VERBENA_TRY(endpoint, LocalLink::Endpoint::create());
  VERBENA_TRY(counters_file, control::SharedCounters::create());
  VERBENA_TRY(shared_counters, os::map<control::SharedCounters>(counters_file.get()));
  for (const Port& port : ports) shared_counters->ports[port.index].device = {port.name};
  VERBENA_TRY(control_file, os::make_sealed_memory("verbena-board", sizeof(control::ControlPage)));
  VERBENA_TRY(control_page, os::map<control::ControlPage>(control_file.get()));

  VERBENA_TRY(joined,
              control::Client::open(settings.fabric,
                                    {.ask = control::Opcode::join, .text = {settings.to_lines()}},
                                    std::array{endpoint.file.get(), endpoint.wakeup.fd(),
                                               control_file.get(), counters_file.get()}));
  auto& [daemon, answer] = joined;
  std::unique_ptr<faults::Recorder> recorder;
  if (!settings.capture.empty()) {
    VERBENA_TRY(inlet, daemon.open_capture(settings.capture));
    recorder = std::make_unique<capture::Feed>(std::move(inlet));
  }
  std::unique_ptr<Attachment> attachment{
      new Attachment{{ports, notifier, std::move(daemon), static_cast<Slot>(answer.reply.number),
                      std::move(endpoint), std::move(shared_counters), std::move(control_page),
                      injector, std::move(recorder)}}};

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
      notifier_{parts.notifier},
      daemon_{std::move(parts.daemon)},
      shared_counters_{std::move(parts.shared_counters)},
      local_{std::move(parts.endpoint), parts.slot, daemon_, *this},
      scheduler_{parts.slot, os::random_number(), *this},
      reporter_{std::move(parts.control_page), parts.slot, daemon_, scheduler_},
      fault_layer_{parts.injector, scheduler_, arrivals_, std::move(parts.recorder)} {}

Result<> Attachment::open_port(const Port& port) {
  if (port.netdev.empty() || !wire_) return {};
  open_ports_.set(port.index);
  for (const GidEntry& entry : port.gids) {
    if (entry.gid.is_zero() || wire_->receives_for(entry.gid)) continue;
    auto socket = daemon_.borrow_socket({entry.gid, entry.interface_index});
    VERBENA_CHECK(socket);
    VERBENA_CHECK(wire_->add_socket({std::move(*socket), entry.gid, entry.gid}));
  }
  return {};
}

void Attachment::follow(const Port& before, const Port& port) {
  if (streams_ && port.is_up && !before.is_up) streams_->resume();
  if (!open_ports_[port.index]) return;
  for (const GidEntry& entry : before.gids) {
    if (port.find_gid(entry.gid) == nullptr) wire_->remove_sockets(entry.gid);
  }
  if (const auto opened = open_port(port); !opened)
    notifier_.explain("{} cannot receive on a new address: {}", port.name, opened.error().reason);
}

void Attachment::close_ports() {
  if (!wire_) return;
  for (const Port& port : ports_) {
    for (const GidEntry& entry : port.gids) wire_->remove_sockets(entry.gid);
  }
}

// Queue pairs

Result<> Attachment::add(QueuePair& qp) {
  qp.peer_query = &reporter_;
  return scheduler_.add(qp, counters(qp.port));
}

void Attachment::follow_rules() {
  is_intercepting_ = fault_layer_.is_needed();
  scheduler_.set_filter(is_intercepting_ ? &fault_layer_ : nullptr);
}

void Attachment::transmit(QueuePair& qp, Instant now) {
  if (streams_) return streams_->review(qp);
  scheduler_.review(qp);
  scheduler_.transmit(now, Scheduler::Acks::send);
}

void Attachment::remove(QueuePair& qp) {
  if (streams_) streams_->remove(qp);
  scheduler_.remove(qp);
}

// Routes

Result<> check_reachable(const Port& port, const AddressVector& av) {
  const Gid& to = av.destination;
  if (to.is_multicast() || port.is_local(to)) return {};
  if (port.netdev.empty()) {
    return refuse(ENETUNREACH,
                  "{} is not an address of this machine; to reach others, attach the "
                  "device to an interface with --netdev",
                  to_string(to));
  }
  VERBENA_CHECK(os::find_route(av.source, to, source_of(port, av).interface));
  return {};
}

Route& Attachment::route(const Port& port, const AddressVector& av, Qpn destination) {
  const Gid& to = av.destination;
  const Slot slot = slot_of(destination);
  if (!to.is_multicast()) {
    if (port.is_local(to) || !wire_) return local_.route_to(slot);
    return wire_->route(source_of(port, av), to, slot);
  }
  Route* const beyond =
      multicasts_on_wire(port)
          ? &wire_->route(source_of(port, av), ip_group_for(to, av.source.is_ipv4()), slot)
          : nullptr;
  return port.wire_only ? *beyond : local_.route_to_group(to, beyond);
}

// Multicast

Result<> Attachment::attach_to_group(QueuePair& qp, const Gid& group) {
  auto& groups = scheduler_.groups;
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
  const auto found = scheduler_.groups.find(group);
  if (found == scheduler_.groups.end() || std::erase(found->second, &qp) == 0) {
    return refuse(EINVAL, "QP {:#x} is not attached to {}", qp.number, to_string(group));
  }
  if (found->second.empty()) {
    scheduler_.groups.erase(found);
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
                          return wire_->add_socket({std::move(socket), address, group});
                        });
      if (over_ipv4 == prefers_ipv4) VERBENA_CHECK(joined);
    }
  }
  return daemon_.enlist(control::Client::group_name(group));
}

void Attachment::leave_group(const Gid& group) {
  if (wire_) wire_->remove_sockets(group);
  daemon_.withdraw(control::Client::group_name(group));
}

// Progress

Progress Attachment::step(Instant now, bool is_spinning, Scheduler::Acks acks) {
  now_ = now;
  progress_ = {};
  if (streams_) streams_->step(now, progress_);
  local_.receive();
  if (wire_) {
    is_reading_wire_ = true;
    wire_->receive(!is_spinning);
    is_reading_wire_ = false;
  }
  fault_layer_.release(now);
  scheduler_.handle_timeouts(now);
  if (scheduler_.transmit(now, acks)) progress_.has_worked = true;
  local_.finish_batch();
  return progress_;
}

void Attachment::on_packet(const wire::Packet& packet) {
  progress_.has_worked = true;
  if (is_reading_wire_) ++counters_at(packet.av->destination)[Counter::wire_packets_received];
  is_intercepting_ ? fault_layer_.receive(now_, packet) : deliver(packet);
}

void Attachment::deliver(const wire::Packet& packet) {
  if (packet.header.traits().is_one_sided()) progress_.served_one_sided = true;
  if (!scheduler_.handle_packet(now_, packet)) {
    on_drop(packet.av->destination, Counter::dropped_unknown_qp, {});
  }
}

void Attachment::on_drop(const Gid& address, Counter reason, std::string_view explanation) {
  ++counters_at(address)[reason];
  if (!explanation.empty()) notifier_.explain("{}", explanation);
}

/// The counters of the port that has an address, or else of the first.
Counters& Attachment::counters_at(const Gid& address) {
  const auto port = std::ranges::find_if(
      ports_, [&](const Port& each) { return each.find_gid(address) != nullptr; });
  return counters(port != ports_.end() ? *port : ports_[0]);
}

}  // namespace verbena
