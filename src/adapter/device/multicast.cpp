#include "adapter/device/multicast.hpp"

#include "adapter/device/ib_transport.hpp"
#include "adapter/device/qp_commands.hpp"
#include "protocol/wire/network_header.hpp"

namespace verbena {

Result<> MulticastGroups::attach(Worker& worker, QueuePair& qp, const Gid& group) {
  VERBENA_TRY(member, device_.live_member());
  if (!groups_.contains(group)) {
    if (groups_.size() == limits::kMulticastGroups)
      return refuse(ENOMEM, "a process can be in {} groups; detach from some", groups_.size());
    if (auto joined = join(*member, qp.port, group); !joined) return leave(*member, group), joined;
  }
  std::vector<const QueuePair*>& members = groups_[group];
  if (std::ranges::count(members, &qp) > 0) return {};
  if (members.size() == limits::kQueuePairsInGroup)
    return refuse(ENOMEM, "a group takes {} QPs of a process; detach some", members.size());

  const Worker::Guard guard{worker};
  VERBENA_CHECK(check_attached(qp));
  members.push_back(&qp);
  static_cast<IbTransport*>(worker.transport())->attach_to_group(qp, group);
  member->mailbox().header().multicast_workers |= set_of(worker.index());
  return {};
}

Result<> MulticastGroups::detach(Worker& worker, QueuePair& qp, const Gid& group) {
  VERBENA_TRY(member, device_.live_member());
  const auto found = groups_.find(group);
  if (found == groups_.end() || std::erase(found->second, &qp) == 0)
    return refuse(EINVAL, "QP {:#x} is not attached to {}", qp.number, to_string(group));
  if (const Worker::Guard guard{worker};
      qp.is_attached() &&
      !static_cast<IbTransport*>(worker.transport())->detach_from_group(qp, group))
    member->mailbox().header().multicast_workers &= ~set_of(worker.index());
  if (found->second.empty()) {
    groups_.erase(found);
    leave(*member, group);
  }
  return {};
}

Result<> MulticastGroups::join(FabricMember& member, const Port& port, const Gid& group) {
  const FabricMember::Daemon daemon =
      member.daemon();  // Its lock also keeps the port's addresses still.
  if (port.multicasts_on_wire()) {
    // Senders may use either version of IP. The one that the port prefers has to work.
    const bool prefers_ipv4 = port.gids[0].gid.is_ipv4();
    for (const bool over_ipv4 : {prefers_ipv4, !prefers_ipv4}) {
      const Gid address = wire::ip_group_for(group, over_ipv4);
      if (over_ipv4 != prefers_ipv4 && group.is_ipv4()) break;
      auto joined = open_group_socket(address, port.gids[0].interface_index)
                        .and_then([&](os::Descriptor socket) {
                          return device_.wire().add_socket({std::move(socket), address, group});
                        });
      if (over_ipv4 == prefers_ipv4) VERBENA_CHECK(joined);
    }
  }
  return daemon->join_set(control::Client::group_name(group));
}

void MulticastGroups::leave(FabricMember& member, const Gid& group) {
  if (const std::scoped_lock lock{device_.wire().mutex()}; device_.wire().is_open())
    device_.wire().input()->remove_sockets(group);
  member.daemon()->leave_set(control::Client::group_name(group));
}

}  // namespace verbena
