#pragma once

#include <map>
#include <vector>

#include "adapter/link/local_route.hpp"

namespace verbena {

/// The shared-memory link of one process: its mailbox, and its routes to other processes.
/// The engine's lock guards it, except where noted.
class LocalLink {
 public:
  /// An empty mailbox, to be shown to the daemon before the process has a slot.
  struct Endpoint {
    static Result<Endpoint> create();

    os::Descriptor file;
    os::Mapped<Mailbox> mailbox;
    os::Wakeup wakeup;
  };

  LocalLink(Endpoint endpoint, Slot slot, Directory& directory, LinkListener& listener);

  LocalRoute& route_to(Slot slot);
  /// Reaches every local member of a multicast group, and `beyond` too if it is not null.
  Route& route_to_group(const Gid& group, Route* beyond);

  /// Hands a batch from each active ring to the listener.
  void receive();
  /// Tells writers that what was received has been answered.
  void finish_batch();

  /// Asks writers to ring the wake-up. False if there is something to receive first.
  bool prepare_to_sleep();
  /// Says whether acknowledgements are to ring it too. False if one may just have failed to.
  bool want_acks(bool wants);
  /// From the sleeping thread, without the lock.
  void wake_up() const { endpoint_.mailbox->is_asleep.store(0, std::memory_order_relaxed); }

  const os::Wakeup& wakeup() const { return endpoint_.wakeup; }

 private:
  struct Inbound {
    os::Mapped<Ring> ring;
    RingReader reader;
    bool was_used = true;  ///< Since the last sweep.
  };

  template <class Visit>
  void for_each_active(Visit visit);
  Inbound* open_inbound(Slot slot);
  void receive_from(Slot slot, Inbound& inbound);
  void sweep();
  bool has_pending();

  Endpoint endpoint_;
  LocalOrigin origin_;
  std::array<std::unique_ptr<Inbound>, kSlotCount> inbound_;
  std::array<std::unique_ptr<LocalRoute>, kSlotCount> routes_;
  std::map<std::pair<Gid, Route*>, std::unique_ptr<Route>> group_routes_;
  std::vector<Inbound*> unanswered_;
  std::uint32_t rounds_ = 0;
};

}  // namespace verbena
