#include "adapter/device/reporter.hpp"

namespace verbena {
namespace {

using control::Board;
using Kind = Testimony::Kind;

bool is_peer_on_this_machine(const QpContext& qp) {
  const Gid& address = qp.attributes.path.destination;
  return qp.port.is_local(address) || address.is_loopback() ||
         std::ranges::count(qp.port.machine_addresses, address) > 0;
}

}  // namespace

Reporter::Reporter(os::Mapped<Board> board, Slot slot, control::Client& daemon,
                   Dispatcher& dispatcher)
    : board_{std::move(board)}, slot_{slot}, daemon_{daemon}, dispatcher_{dispatcher} {
  board_->command = {program_invocation_short_name};
}

void Reporter::answer(Qpn qpn) {
  Board::Inquiry& inquiry = board_->inquiry_about(qpn);
  QueuePair* const qp = dispatcher_.queue_pair(qpn);
  ++inquiry.edition;
  inquiry.exists = qp != nullptr;
  inquiry.answer = qp != nullptr ? qp->snapshot() : QpSnapshot{.number = qpn};
  ++inquiry.edition;
}

void Reporter::answer_inquiries() {
  for (Board::Inquiry& inquiry : board_->inquiries) {
    if (const Qpn qpn = inquiry.question.exchange(0); qpn != 0) answer(qpn);
  }
}

void Reporter::take_census(std::span<const Port> ports, const faults::Rules& rules) {
  Board::Census& census = board_->census;
  census.faults = {to_string(rules)};
  for (const Port& port : ports) {
    census.devices[port.index] = {{port.name},
                                  kLinkNames[static_cast<std::size_t>(port.kind)],
                                  {to_string(port.gids[0].gid)},
                                  port.is_up,
                                  port.imposed.is_unplugged,
                                  mtu_bytes(port.mtu)};
  }
  const std::vector<QueuePair*> all = dispatcher_.queue_pairs();
  std::ranges::transform(all, census.qps.begin(), &QueuePair::snapshot);
  census.qp_count = static_cast<std::uint32_t>(all.size());
}

void Reporter::ask_about_peer(const QpContext& qp) {
  const Qpn peer = qp.attributes.dest_qp_num;
  if (!is_peer_on_this_machine(qp)) return;
  if (slot_of(peer) == slot_) return answer(peer);
  if (const auto access = daemon_.find_board(slot_of(peer))) {
    access->board->inquiry_about(peer).question = peer;
    access->ask(&Board::answer_inquiries);
  }
}

Testimony Reporter::hear_about_peer(const QpContext& qp) {
  const Qpn peer = qp.attributes.dest_qp_num;
  if (!is_peer_on_this_machine(qp)) return {};
  const auto access = daemon_.find_board(slot_of(peer));
  if (!access) return {access.error().code == ENOENT ? Kind::no_process : Kind::unknown};

  Testimony testimony{.process = text("{} (pid {})", access->board->command.view(), access->pid)};
  const Board::Inquiry& inquiry = access->board->inquiry_about(peer);
  const std::uint32_t edition = inquiry.edition;
  const bool exists = inquiry.exists;
  const QpSnapshot answer = inquiry.answer;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (edition % 2 == 0 && edition == inquiry.edition && answer.number == peer) {
    testimony.kind = exists ? Kind::found : Kind::no_such_qp;
    testimony.qp = answer;
  }
  if (access->board->is_gone != 0) testimony.kind = Kind::process_ended;
  return testimony;
}

}  // namespace verbena
