#pragma once

#include <map>

#include "adapter/device/worker.hpp"

namespace verbena {

class Device;
class FabricMember;

/// The multicast groups that a process has joined, and its queue pairs in each.
/// The device's lifecycle lock guards it.
class MulticastGroups {
 public:
  explicit MulticastGroups(Device& device) : device_{device} {}

  Result<> attach(Worker& worker, QueuePair& qp, const Gid& group);
  Result<> detach(Worker& worker, QueuePair& qp, const Gid& group);
  /// The process has left the fabric.
  void clear() { groups_.clear(); }

 private:
  Result<> join(FabricMember& member, const Port& port, const Gid& group);
  void leave(FabricMember& member, const Gid& group);

  Device& device_;
  std::map<Gid, std::vector<const QueuePair*>> groups_;
};

}  // namespace verbena
