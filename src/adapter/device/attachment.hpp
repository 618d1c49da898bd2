#pragma once

#include "adapter/device/fault_layer.hpp"
#include "adapter/device/peer_query.hpp"
#include "adapter/device/scheduler.hpp"
#include "adapter/device/streams.hpp"
#include "adapter/link/local_link.hpp"
#include "adapter/link/udp_link.hpp"
#include "fabric/control/client.hpp"
#include "fabric/control/shared_counters.hpp"

namespace verbena {

/// A process's place on the fabric: its slot, its links and the queue pairs that use them.
/// It exists while a device is open. The engine's lock guards it.
class Attachment final : Router, LinkListener {
 public:
  static Result<std::unique_ptr<Attachment>> create(const Settings& settings,
                                                    std::span<const Port> ports, Notifier& notifier,
                                                    faults::Injector& injector);

  Scheduler& scheduler() { return scheduler_; }
  control::Client& daemon() { return daemon_; }
  Reporter& reporter() { return reporter_; }
  LocalLink& local_link() { return local_; }
  Counters& counters(const Port& port) { return shared_counters_->ports[port.index].counters; }
  /// Readable when something has come over the wire; -1 if there is no wire.
  int wire_fd() const { return streams_ ? streams_->fd() : wire_ ? wire_->fd() : -1; }
  /// Null unless the devices are iWARP.
  Streams* streams() { return streams_.get(); }

  /// Starts receiving for a port's addresses, if it is on the wire.
  Result<> open_port(const Port& port);
  /// Does so for the addresses that an open port has gained, and stops for those it has lost.
  void follow(const Port& before, const Port& port);
  /// Stops receiving from the wire, so that a new daemon can have the addresses.
  void close_ports();

  /// Call after posting to a queue pair or changing it.
  void transmit(QueuePair& qp, Instant now);
  Result<> add(QueuePair& qp);
  void remove(QueuePair& qp);
  /// Call when the fault rules have changed.
  void follow_rules();
  /// Whether a fault rule is keeping a packet for later.
  bool holds_packets() const { return fault_layer_.next_deadline() != kNever; }

  Result<> attach_to_group(QueuePair& qp, const Gid& group);
  Result<> detach_from_group(QueuePair& qp, const Gid& group);

  /// Receives a batch, runs the timers and sends a batch. `is_spinning`: the next call comes soon.
  Progress step(Instant now, bool is_spinning, Scheduler::Acks acks);
  Instant next_deadline() const {
    return streams_ ? streams_->next_deadline()
                    : std::min(scheduler_.next_deadline(), fault_layer_.next_deadline());
  }

 private:
  struct Parts;
  explicit Attachment(Parts parts);

  /// Hands the queue pairs what the interceptor lets in.
  class Arrivals final : public LinkListener {
   public:
    explicit Arrivals(Attachment& attachment) : attachment_{attachment} {}
    void on_packet(const wire::Packet& packet) override { attachment_.deliver(packet); }
    void on_drop(const Gid& address, Counter reason, std::string_view explanation) override {
      attachment_.on_drop(address, reason, explanation);
    }

   private:
    Attachment& attachment_;
  };

  Route& route(const Port& port, const AddressVector& av, Qpn destination) override;
  void on_packet(const wire::Packet& packet) override;
  void on_drop(const Gid& address, Counter reason, std::string_view explanation) override;
  void deliver(const wire::Packet& packet);
  Counters& counters_at(const Gid& address);
  Result<> join_group(const Port& port, const Gid& group);
  void leave_group(const Gid& group);

  std::span<const Port> ports_;
  Notifier& notifier_;
  control::Client daemon_;
  os::Mapped<control::SharedCounters> shared_counters_;
  LocalLink local_;
  std::unique_ptr<UdpLink> wire_;
  std::unique_ptr<Streams> streams_;
  std::bitset<limits::kDevices> open_ports_;
  Scheduler scheduler_;
  Reporter reporter_;
  Arrivals arrivals_{*this};
  FaultLayer fault_layer_;
  bool is_intercepting_ = false;

  // Of the step under way.
  Instant now_;
  Progress progress_;
  bool is_reading_wire_ = false;
};

/// Fails if packets with this address vector would have no way to go.
Result<> check_reachable(const Port& port, const AddressVector& av);

}  // namespace verbena
