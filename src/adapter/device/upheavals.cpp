// What the daemon's news, its loss and fault rules do to a running process.
#include <ctime>

#include "adapter/device/engine.hpp"
#include "lab/faults/vocabulary.hpp"
#include "os/clock.hpp"
#include "os/process.hpp"

namespace verbena {
namespace {

using faults::Action;
using faults::Rule;
using faults::Trigger;

/// A peer that has lost our acknowledgement asks again after 2, 6, 14, 30 and 62 ms.
constexpr Duration kQuietBeforeClosing = 70ms;
constexpr Duration kLongestLinger = 1s;

faults::Subject subject_for(const QueuePair& qp, std::string_view opcode) {
  return {.device = qp.port.name, .name = opcode, .qpn = qp.number, .qp_ordinal = qp.ordinal};
}

}  // namespace

void Engine::serve_control_requests(control::ControlPage& control_page) {
  control_page.reload.run_if_pending([this] {
    const Hold hold{*this};
    follow_ports(*attachment_);
    for (const Rule& rule : follow_rules(*attachment_)) strike_at_once(rule);
  });
  control_page.answer_queries.run_if_pending([this] {
    const Hold hold{*this};
    attachment_->reporter().answer_queries();
  });
  control_page.take_snapshot.run_if_pending([this] {
    const Hold hold{*this};
    attachment_->reporter().take_snapshot(ports_, injector_.rules());
  });
}

void Engine::lose_fabric() {
  const Hold hold{*this};
  catch_up();  // A peer's last message may have come first.
  is_lost_ = true;
  notifier_.explain(
      "the daemon has gone, or the program closed our descriptors, so the device has failed "
      "(IBV_EVENT_DEVICE_FATAL); close it and open it again");
  for (const auto& [device, port] : open_devices_) notifier_.raise(*device, IBV_EVENT_DEVICE_FATAL);
  for (QueuePair* qp : attachment_->scheduler().queue_pairs()) {
    qp->stop();
    attachment_->remove(*qp);
  }
  attachment_->close_ports();
}

void Engine::follow_ports(Attachment& attachment) {
  const std::vector<Port> old_ports = ports_;
  attachment.daemon().update(settings_, ports_);
  for (const Port& port : ports_) {
    attachment.follow(old_ports[port.index], port);
    if (port.imposed.is_unplugged && !old_ports[port.index].imposed.is_unplugged && attachment_)
      fail_device(port, "it has been unplugged");
  }
  for (const auto& [device, port] : open_devices_) {
    const Port& before = old_ports[port->index];
    if (port->imposed.is_unplugged || before.imposed.is_unplugged) continue;
    if (port->is_up != before.is_up)
      notifier_.raise(*device, port->is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    if (port->shown_gids() != before.shown_gids()) notifier_.raise(*device, IBV_EVENT_GID_CHANGE);
  }
}

std::vector<bool> Engine::find_present() {
  const os::NoCancellation no_cancellation;
  const Hold hold{*this};
  if (attachment() == nullptr) {
    // Only a daemon that is there already can have been told to unplug anything.
    if (auto daemon = control::Client::open_existing(settings_.fabric))
      daemon->update(settings_, ports_);
  }
  std::vector<bool> present;
  for (const Port& port : ports_) present.push_back(!port.imposed.is_unplugged);
  return present;
}

void Engine::fail_device(const Port& port, std::string_view cause) {
  notifier_.explain("{} has failed (IBV_EVENT_DEVICE_FATAL): {}", port.name, cause);
  for (const auto& [device, its_port] : open_devices_) {
    if (its_port != &port) continue;
    notifier_.raise(*device, IBV_EVENT_DEVICE_FATAL);
    if (port.imposed.is_unplugged) device->on_removal();
  }
  for (QueuePair* qp : attachment_->scheduler().queue_pairs()) {
    if (&qp->port == &port) qp->stop(), transmit(*qp);
  }
}

/// Returns the rules that are new.
faults::Rules Engine::follow_rules(Attachment& attachment) {
  const auto rules = attachment.daemon().list_faults();
  faults::Rules fresh = rules ? injector_.adopt(*rules) : faults::Rules{};
  has_call_rules_ = injector_.has(Trigger::call);
  attachment.follow_rules();
  return fresh;
}

Result<> Engine::judge_call(std::string_view verb) {
  const Hold hold{*this};
  Result<> verdict;
  injector_.evaluate(Trigger::call, {.name = verb}, [&](const Rule& rule) {
    count(Counter::fault_errors);
    verdict = refuse(rule.error, "the fault rule \"{}\" says so", rule.text);
  });
  return verdict;
}

void Engine::judge_posts(QueuePair& qp, std::uint64_t first) {
  for (std::uint64_t index = first; index < qp.sends.tail() && qp.can_send(); ++index) {
    SendWqe& wqe = qp.sends[index];
    injector_.evaluate(Trigger::post, subject_for(qp, faults::opcode_name(wqe.opcode)),
                       [&](const Rule& rule) {
                         if (rule.action == Action::fatal) return strike_fatally(qp, rule);
                         qp.count(Counter::fault_errors);
                         qp.last_fault = rule.text;
                         wqe.forced_status = rule.status;
                       });
  }
}

void Engine::strike_at_once(const Rule& rule) {
  if (rule.action != Action::fatal || rule.trigger() != Trigger::none) return;
  if (rule.target == faults::Target::device && rule.filter.qp == 0) {
    for (const Port& port : ports_) {
      if (faults::Injector::matches(rule, {.device = port.name}))
        count(Counter::fault_errors),
            fail_device(port, text("the fault rule \"{}\" says so", rule.text));
    }
    return;
  }
  for (QueuePair* qp : attachment_->scheduler().queue_pairs()) {
    if (qp->state() != IBV_QPS_ERR && faults::Injector::matches(rule, subject_for(*qp, {})))
      strike_fatally(*qp, rule), transmit(*qp);
  }
}

void Engine::strike_fatally(QueuePair& qp, const Rule& rule) {
  qp.count(Counter::fault_errors);
  qp.last_fault = rule.text;
  if (rule.target == faults::Target::device) return fail_device(qp.port, qp.fault_reason());
  if (rule.target == faults::Target::cq && qp.send_cq != nullptr) qp.send_cq->break_down();
  qp.fail(IBV_EVENT_QP_FATAL, qp.fault_reason());
}

/// A program closes as soon as it has its last message. If a rule lost the acknowledgement, its
/// peer would then fail through no fault of either, so the queue pairs stay to answer until they
/// are quiet.
void Engine::linger(std::span<QueuePair* const> closing) {
  if (!injector_.has(Trigger::packet)) return;
  const auto is_quiet = [](const QueuePair* qp) {
    return !qp->is_reliable() || !qp->can_receive() ||
           os::now() - qp->last_request_time > kQuietBeforeClosing;
  };
  for (const Instant end = os::now() + kLongestLinger;
       os::now() < end &&
       (attachment_->holds_packets() || !std::ranges::all_of(closing, is_quiet));) {
    const timespec pause = os::to_timespec(200us);
    if (!step(os::now(), false, Scheduler::Acks::send).has_worked)
      syscall(SYS_nanosleep, &pause, nullptr);
  }
}

}  // namespace verbena
