#pragma once

#include "adapter/device/scheduler.hpp"
#include "lab/faults/tap.hpp"

namespace verbena {

/// Shows a process's packets, both ways, to its fault rules and its capture.
/// The engine's lock guards it.
class FaultLayer final : public PacketFilter {
 public:
  /// `arrivals` gets the packets that are let in. `recorder` may be null.
  FaultLayer(faults::Injector& injector, Scheduler& scheduler, LinkListener& arrivals,
             std::unique_ptr<faults::Recorder> recorder)
      : injector_{injector},
        scheduler_{scheduler},
        arrivals_{arrivals},
        recorder_{std::move(recorder)} {}

  bool is_needed() const { return recorder_ != nullptr || injector_.has(faults::Trigger::packet); }

  bool has_room() const override { return tap_.has_room(); }
  void send(Instant now, QpContext& qp, Route& route, const wire::OutPacket& packet) override;
  void receive(Instant now, const wire::Packet& packet);

  void release(Instant now) { tap_.release(now); }
  Instant next_deadline() const { return tap_.next_deadline(); }

 private:
  class RouteOutlet final : public faults::PacketSink {
   public:
    explicit RouteOutlet(Route& route) : route_{route} {}
    bool has_room() override { return route_.has_room(Route::Need::any_packet); }
    void deliver(Instant now, const faults::StoredPacket& stored) override;

   private:
    Route& route_;
  };

  class Entrance final : public faults::PacketSink {
   public:
    explicit Entrance(LinkListener& arrivals) : arrivals_{arrivals} {}
    void deliver(Instant now, const faults::StoredPacket& stored) override;

   private:
    LinkListener& arrivals_;
  };

  /// Fills `fired_`.
  void evaluate(QpContext& qp, const wire::Header& header, const AddressVector& av,
                faults::Direction direction);
  void receive_one(Instant now, const wire::Packet& packet);

  faults::Injector& injector_;
  Scheduler& scheduler_;
  LinkListener& arrivals_;
  Entrance entrance_{arrivals_};
  std::unique_ptr<faults::Recorder> recorder_;
  faults::Tap tap_{recorder_.get()};
  std::map<Route*, RouteOutlet> outlets_;
  std::vector<const faults::Rule*> fired_;
};

}  // namespace verbena
