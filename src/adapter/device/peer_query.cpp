#include "adapter/device/peer_query.hpp"

namespace verbena {
namespace {

using control::ControlPage;
using Kind = PeerState::Kind;

bool is_peer_on_this_machine(const QpContext& qp) {
  const Gid& address = qp.attributes.path.destination;
  return qp.port.is_local(address) || address.is_loopback() ||
         std::ranges::count(qp.port.machine_addresses, address) > 0;
}

}  // namespace

Reporter::Reporter(os::Mapped<ControlPage> control_page, Slot slot, control::Client& daemon,
                   Scheduler& scheduler)
    : control_page_{std::move(control_page)}, slot_{slot}, daemon_{daemon}, scheduler_{scheduler} {
  control_page_->command = {program_invocation_short_name};
}

void Reporter::answer(Qpn qpn) {
  ControlPage::QpQuery& query = control_page_->query_about(qpn);
  QueuePair* const qp = scheduler_.queue_pair(qpn);
  ++query.sequence;
  query.exists = qp != nullptr;
  query.answer = qp != nullptr ? qp->snapshot() : QpSnapshot{.number = qpn};
  ++query.sequence;
}

void Reporter::answer_queries() {
  for (ControlPage::QpQuery& query : control_page_->queries) {
    if (const Qpn qpn = query.question.exchange(0); qpn != 0) answer(qpn);
  }
}

void Reporter::take_snapshot(std::span<const Port> ports, const faults::Rules& rules) {
  ControlPage::Snapshot& snapshot = control_page_->snapshot;
  snapshot.faults = {to_string(rules)};
  for (const Port& port : ports) {
    snapshot.devices[port.index] = {{port.name},
                                    kLinkNames[static_cast<std::size_t>(port.kind)],
                                    {to_string(port.gids[0].gid)},
                                    port.is_up,
                                    port.imposed.is_unplugged,
                                    mtu_bytes(port.mtu)};
  }
  const std::vector<QueuePair*> all = scheduler_.queue_pairs();
  std::ranges::transform(all, snapshot.qps.begin(), &QueuePair::snapshot);
  snapshot.qp_count = static_cast<std::uint32_t>(all.size());
}

void Reporter::request_peer_state(const QpContext& qp) {
  const Qpn peer = qp.attributes.dest_qp_num;
  if (!is_peer_on_this_machine(qp)) return;
  if (slot_of(peer) == slot_) return answer(peer);
  if (const auto access = daemon_.find_control_page(slot_of(peer))) {
    access->control_page->query_about(peer).question = peer;
    access->ask(&ControlPage::answer_queries);
  }
}

PeerState Reporter::read_peer_state(const QpContext& qp) {
  const Qpn peer = qp.attributes.dest_qp_num;
  if (!is_peer_on_this_machine(qp)) return {};
  const auto access = daemon_.find_control_page(slot_of(peer));
  if (!access) return {access.error().code == ENOENT ? Kind::no_process : Kind::unknown};

  PeerState state{.process =
                      text("{} (pid {})", access->control_page->command.view(), access->pid)};
  const ControlPage::QpQuery& query = access->control_page->query_about(peer);
  const std::uint32_t sequence = query.sequence;
  const bool exists = query.exists;
  const QpSnapshot answer = query.answer;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (sequence % 2 == 0 && sequence == query.sequence && answer.number == peer) {
    state.kind = exists ? Kind::found : Kind::no_such_qp;
    state.qp = answer;
  }
  if (access->control_page->is_gone != 0) state.kind = Kind::process_ended;
  return state;
}

}  // namespace verbena
