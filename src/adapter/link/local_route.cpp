#include "adapter/link/local_route.hpp"

namespace verbena {
namespace {

/// A packet this long is announced at once, so that the reader copies it while we copy the next.
constexpr std::uint32_t kAnnounceAtOnce = 16 * KiB;

bool is_plain_ack(const wire::Header& header) {
  return header.traits().operation == wire::Operation::acknowledge &&
         header.syndrome.kind() == wire::Syndrome::Kind::ack;
}

}  // namespace

Route::Traits LocalRoute::traits() const {
  return {.max_gso_bytes = GatherList::kMaxSize, .min_timeout = 4ms};
}

Result<> LocalRoute::connect() {
  auto access = origin_.directory.find_process(slot_);
  VERBENA_CHECK(access);
  VERBENA_CHECK(os::check_sealed(access->file.get(), Mailbox::kFileSize));
  auto mailbox = os::map<Mailbox>(access->file.get());
  VERBENA_CHECK(mailbox);
  auto ring = os::map<Ring>(access->file.get(), Mailbox::ring_offset(origin_.slot));
  VERBENA_CHECK(ring);
  const RingWriter writer{**ring};
  peer_ = std::make_unique<Peer>(
      Peer{std::move(*mailbox), std::move(*ring), os::Wakeup{std::move(access->wakeup)}, writer});
  has_unannounced_ = has_urgent_ = true;
  return {};
}

void LocalRoute::reconnect_if_changed() {
  peer_.reset();
  const std::uint32_t version = origin_.mailbox.fabric_version;
  if (std::exchange(asked_at_version_, version) == version) return;
  if (auto connected = connect(); !connected && connected.error().code != ENOENT) {
    asked_at_version_.reset();
    origin_.listener.on_drop(
        {}, Counter::dropped_send_error,
        text("packets for a local process are being dropped: {}", connected.error().reason));
  }
}

bool LocalRoute::has_room(Need need) {
  if (!is_connected()) [[unlikely]]
    reconnect_if_changed();
  const bool fits = !peer_ || peer_->writer.has_room(need == Need::acknowledgement);
  is_overflowing_ = !fits && is_unheard();
  return fits || is_overflowing_;
}

void LocalRoute::send(const wire::OutPacket& packet) {
  if (!peer_) return origin_.listener.on_drop(packet.av->source, Counter::dropped_no_peer, {});
  if (is_overflowing_) [[unlikely]] {
    origin_.listener.on_drop(packet.av->source, Counter::dropped_ring_full, {});
  } else {
    peer_->writer.write(packet);
  }
  has_unannounced_ = true;
  has_urgent_ = has_urgent_ || !is_plain_ack(packet.header);
  if (packet.payload.size() >= kAnnounceAtOnce) flush();
}

void LocalRoute::flush() {
  if (!std::exchange(has_unannounced_, false) || !peer_) return;
  peer_->writer.publish();
  // The reader clears a flag and then looks at the ring; we fill the ring and then look at the
  // flag.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  RingSet& active = peer_->mailbox->active_rings;
  if (!active.contains(origin_.slot)) active.insert(origin_.slot);
  if (std::exchange(has_urgent_, false) || peer_->mailbox->wants_acks != 0) wake();
}

void LocalRoute::wake() const {
  if (peer_ && peer_->mailbox->is_asleep != 0 && peer_->mailbox->is_asleep.exchange(0) != 0) {
    peer_->wakeup.signal();
  }
}

bool LocalRoute::is_peer_behind(std::uint32_t mark) const {
  // A mark ahead of the ring was made for an earlier owner of the slot.
  return is_connected() && !is_unheard() && peer_->writer.written() - mark <= 2 * Ring::kCells &&
         !peer_->writer.is_answered(mark);
}

}  // namespace verbena
