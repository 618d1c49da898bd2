#pragma once

#include "adapter/link/ring.hpp"
#include "os/shared_memory.hpp"

namespace verbena {

/// A set of rings, by their writers' slots, that several processes change.
class RingSet {
 public:
  bool contains(Slot slot) const { return (words_[slot / kBits] & bit_of(slot)) != 0; }
  void insert(Slot slot) { words_[slot / kBits] |= bit_of(slot); }
  void erase(Slot slot) { words_[slot / kBits] &= ~bit_of(slot); }

  template <class Visit>
  void for_each(Visit visit) const {
    for (unsigned base = 0; base < kSlotCount; base += kBits) {
      for (std::uint64_t rest = words_[base / kBits]; rest != 0; rest &= rest - 1)
        visit(static_cast<Slot>(base + static_cast<unsigned>(std::countr_zero(rest))));
    }
  }

 private:
  static constexpr unsigned kBits = 64;
  static constexpr std::uint64_t bit_of(Slot slot) { return 1ULL << slot % kBits; }

  std::array<std::atomic<std::uint64_t>, kSlotCount / kBits> words_;
};

/// The front of a process's mailbox: a sparse shared file that goes on with one Ring for each slot
/// that might write to it. A ring takes up memory only once it is used.
struct Mailbox {
  static constexpr std::size_t kPage = 64 * KiB;  // The largest on any supported machine.
  static constexpr std::size_t kRingStride = (sizeof(Ring) + kPage - 1) / kPage * kPage;
  static constexpr std::size_t kFileSize = kPage + kSlotCount * kRingStride;
  static constexpr std::size_t ring_offset(Slot writer) { return kPage + writer * kRingStride; }

  /// Those that the owner must look at. It leaves busy ones in, so that their writers need only
  /// read this line.
  RingSet active_rings;
  std::atomic<std::uint32_t> is_asleep;   ///< Whoever clears this rings the owner's wake-up.
  std::atomic<std::uint32_t> wants_acks;  ///< Otherwise a plain ACK is not worth waking it for.

  /// Those that the owner has had no memory to map, so that their writers do not wait.
  RingSet unmapped_rings;

  // Written by the daemon.
  std::atomic<std::uint32_t> is_gone;
  std::atomic<std::uint32_t> fabric_version;  ///< Changes as processes and groups come and go.
};

/// What it takes to write to a process.
struct MailboxAccess {
  os::Descriptor file;
  os::Descriptor wakeup;
};

/// Who else is on the fabric.
class Directory {
 public:
  virtual ~Directory() = default;
  virtual Result<MailboxAccess> find_process(Slot slot) = 0;
  virtual SlotSet find_members(const Gid& group) = 0;
};

}  // namespace verbena
