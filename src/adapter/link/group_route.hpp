#pragma once

#include <functional>
#include <vector>

#include "adapter/link/local_route.hpp"

namespace verbena {

/// Copies each packet to every local process that has joined a multicast group, and to the wire.
class GroupRoute final : public Route {
 public:
  using RouteTo = std::function<std::shared_ptr<LocalRoute>(Slot)>;

  /// `wire` is null for a group that has only local members.
  GroupRoute(LocalEndpoint& endpoint, RouteTo route_to, const Gid& group,
             std::shared_ptr<Route> wire)
      : endpoint_{endpoint},
        route_to_{std::move(route_to)},
        group_{group},
        wire_{std::move(wire)} {}

  Traits traits() const override { return {.is_wire = wire_ != nullptr}; }
  /// Waits a little for a slow member, and then goes on without it.
  Room reserve(Qpn destination, Need need) override;
  std::uint64_t send(const wire::OutPacket& packet) override;
  void flush() override;

 private:
  struct Member {
    std::shared_ptr<LocalRoute> route;
    WorkerSet workers = 0;
    Instant full_since = kNever;
  };

  /// False while the daemon is being asked.
  bool refresh_members();

  LocalEndpoint& endpoint_;
  RouteTo route_to_;
  Gid group_;
  std::shared_ptr<Route> wire_;
  std::optional<std::uint32_t> fabric_version_;
  std::shared_ptr<GroupLookup> lookup_;
  std::vector<Member> members_;
};

}  // namespace verbena
