#include "adapter/link/local_link.hpp"

#include <algorithm>
#include <bit>

#include "os/clock.hpp"

namespace verbena {
namespace {

// How much of one ring to take before answering and turning to the others.
constexpr std::uint32_t kBatchPackets = 64;
constexpr std::size_t kBatchBytes = 256 * KiB;

constexpr std::uint32_t kRoundsBetweenSweeps = 1U << 14;

/// Copies each packet to every process that has joined a group.
class GroupRoute final : public Route {
 public:
  GroupRoute(LocalLink& link, const LocalOrigin& origin, const Gid& group, Route* beyond)
      : link_{link}, origin_{origin}, group_{group}, beyond_{beyond} {}

  Traits traits() const override { return {.is_wire = beyond_ != nullptr}; }

  /// Waits a little for a slow member, and then goes on without it.
  bool has_room(Need need) override {
    refresh();
    return std::ranges::all_of(members_, [need](Member& member) {
      if (member.route->has_room(need)) {
        member.full_since = kNever;
        return true;
      }
      member.full_since = std::min(member.full_since, os::now());
      return os::now() - member.full_since > kPatience;
    });
  }

  void send(const wire::OutPacket& packet) override {
    for (const Member& member : members_) {
      if (member.full_since == kNever) {
        member.route->send(packet);
      } else {
        origin_.listener.on_drop(packet.av->source, Counter::dropped_ring_full, {});
      }
    }
  }

  void flush() override {
    for (const Member& member : members_) member.route->flush();
  }

 private:
  static constexpr Duration kPatience = 20ms;

  struct Member {
    Route* route;
    Instant full_since = kNever;
  };

  void refresh() {
    const std::uint32_t version = origin_.mailbox.fabric_version;
    if (std::exchange(version_, version) == version) return;
    members_.clear();
    const SlotSet slots = origin_.directory.find_members(group_);
    for (unsigned slot = kFirstSlot; slot <= kLastSlot; ++slot) {
      if (slots[slot]) members_.push_back({&link_.route_to(static_cast<Slot>(slot))});
    }
    if (beyond_ != nullptr) members_.push_back({beyond_});
  }

  LocalLink& link_;
  const LocalOrigin& origin_;
  Gid group_;
  Route* beyond_;
  std::optional<std::uint32_t> version_;
  std::vector<Member> members_;
};

}  // namespace

Result<LocalLink::Endpoint> LocalLink::Endpoint::create() {
  auto file = os::make_sealed_memory("verbena-mailbox", Mailbox::kFileSize);
  VERBENA_CHECK(file);
  auto mailbox = os::map<Mailbox>(file->get());
  VERBENA_CHECK(mailbox);
  auto wakeup = os::Wakeup::create();
  VERBENA_CHECK(wakeup);
  return Endpoint{std::move(*file), std::move(*mailbox), std::move(*wakeup)};
}

LocalLink::LocalLink(Endpoint endpoint, Slot slot, Directory& directory, LinkListener& listener)
    : endpoint_{std::move(endpoint)}, origin_{slot, *endpoint_.mailbox, directory, listener} {
  unanswered_.reserve(kSlotCount);
}

LocalRoute& LocalLink::route_to(Slot slot) {
  if (!routes_[slot]) routes_[slot] = std::make_unique<LocalRoute>(origin_, slot);
  return *routes_[slot];
}

Route& LocalLink::route_to_group(const Gid& group, Route* beyond) {
  auto& route = group_routes_[{group, beyond}];
  if (!route) route = std::make_unique<GroupRoute>(*this, origin_, group, beyond);
  return *route;
}

LocalLink::Inbound* LocalLink::open_inbound(Slot slot) {
  auto ring = os::map<Ring>(endpoint_.file.get(), Mailbox::ring_offset(slot));
  if (!ring) {
    endpoint_.mailbox->unmapped_rings.insert(slot);
    endpoint_.mailbox->active_rings.erase(slot);
    origin_.listener.on_drop(
        {}, Counter::dropped_no_peer,
        text("packets from a local process are being dropped: {}", ring.error().reason));
    return nullptr;
  }
  endpoint_.mailbox->unmapped_rings.erase(slot);
  const RingReader reader{**ring};
  inbound_[slot] = std::make_unique<Inbound>(Inbound{std::move(*ring), reader});
  return inbound_[slot].get();
}

template <class Visit>
void LocalLink::for_each_active(Visit visit) {
  endpoint_.mailbox->active_rings.for_each([&](Slot slot) {
    if (Inbound* inbound = inbound_[slot] ? inbound_[slot].get() : open_inbound(slot))
      visit(slot, *inbound);
  });
}

void LocalLink::receive() {
  for_each_active([this](Slot slot, Inbound& inbound) {
    if (inbound.reader.has_pending()) receive_from(slot, inbound);
  });
  if (++rounds_ % kRoundsBetweenSweeps == 0) sweep();
}

void LocalLink::receive_from(Slot slot, Inbound& inbound) {
  wire::Packet packet;
  std::size_t bytes = 0;
  for (std::uint32_t taken = 0; taken < kBatchPackets && bytes < kBatchBytes; ++taken) {
    const RingReader::Found found = inbound.reader.peek(packet);
    if (found == RingReader::Found::nothing) break;
    if (taken > 1) inbound.reader.fetch_ahead();
    if (found == RingReader::Found::packet) {
      origin_.listener.on_packet(packet);
      bytes += packet.size();
    } else {
      origin_.listener.on_drop({},
                               found == RingReader::Found::corrupt ? Counter::dropped_bad_icrc
                                                                   : Counter::dropped_malformed,
                               {});
    }
    inbound.reader.pop();
  }
  inbound.was_used = true;
  unanswered_.push_back(&inbound);
  if (inbound.reader.writer_waits()) {
    LocalRoute& back = route_to(slot);
    back.has_room(Route::Need::acknowledgement);  // Connects, if we have never written to it.
    back.wake();
  }
}

void LocalLink::finish_batch() {
  for (Inbound* inbound : unanswered_) inbound->reader.mark_answered();
  unanswered_.clear();
}

/// Stops looking at rings that have gone quiet. Their writers will put them back.
void LocalLink::sweep() {
  for_each_active([this](Slot slot, Inbound& inbound) {
    if (std::exchange(inbound.was_used, false)) return;
    endpoint_.mailbox->active_rings.erase(slot);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (inbound.reader.has_pending()) endpoint_.mailbox->active_rings.insert(slot);
  });
}

/// After a change that writers look for once they have written.
bool LocalLink::has_pending() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  bool found = false;
  for_each_active(
      [&](Slot, const Inbound& inbound) { found = found || inbound.reader.has_pending(); });
  return found;
}

bool LocalLink::prepare_to_sleep() {
  endpoint_.mailbox->is_asleep = 1;
  if (!has_pending()) return true;
  wake_up();
  return false;
}

bool LocalLink::want_acks(bool wants) {
  if ((endpoint_.mailbox->wants_acks != 0) == wants) return true;
  endpoint_.mailbox->wants_acks = wants ? 1 : 0;
  return !wants || !has_pending();
}

}  // namespace verbena
