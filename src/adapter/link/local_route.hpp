#pragma once

#include <memory>

#include "adapter/link/link.hpp"
#include "adapter/link/mailbox.hpp"
#include "os/wakeup.hpp"

namespace verbena {

/// What the routes of one process share.
struct LocalOrigin {
  Slot slot;
  const Mailbox& mailbox;
  Directory& directory;
  LinkListener& listener;
};

/// The ring to whichever process holds a slot. With none there, packets are dropped and counted.
class LocalRoute final : public Route {
 public:
  LocalRoute(const LocalOrigin& origin, Slot slot) : origin_{origin}, slot_{slot} {}

  Traits traits() const override;
  bool has_room(Need need) override;
  void send(const wire::OutPacket& packet) override;
  void flush() override;
  std::uint32_t mark() const override { return peer_ ? peer_->writer.written() : 0; }
  bool is_peer_behind(std::uint32_t mark) const override;

  /// Wakes the peer if it sleeps.
  void wake() const;

 private:
  struct Peer {
    os::Mapped<Mailbox> mailbox;
    os::Mapped<Ring> ring;
    os::Wakeup wakeup;
    RingWriter writer;
  };

  bool is_connected() const {
    return peer_ && peer_->mailbox->is_gone.load(std::memory_order_relaxed) == 0;
  }
  bool is_unheard() const { return peer_->mailbox->unmapped_rings.contains(origin_.slot); }
  Result<> connect();
  void reconnect_if_changed();

  const LocalOrigin& origin_;
  Slot slot_;
  std::unique_ptr<Peer> peer_;
  std::optional<std::uint32_t> asked_at_version_;
  bool is_overflowing_ = false;  ///< The ring is full, and the peer cannot read it.
  bool has_unannounced_ = false;
  bool has_urgent_ = false;  ///< Among those, more than plain acknowledgements.
};

}  // namespace verbena
