#pragma once

#include "link/ring.hpp"
#include "os/shared_memory.hpp"

namespace verbena {

/// The front of a process's mailbox: a sparse shared file that goes on with one Ring for each slot
/// that might write to it. A ring takes up memory only once it is used.
struct Mailbox {
  static constexpr std::size_t kPage = 64 * KiB;  // The largest on any supported machine.
  static constexpr std::size_t kRingStride = (sizeof(Ring) + kPage - 1) / kPage * kPage;
  static constexpr std::size_t kFileSize = kPage + kSlotCount * kRingStride;
  static constexpr std::size_t ring_offset(Slot writer) { return kPage + writer * kRingStride; }

  /// A bit for each ring that the owner must look at. The owner leaves the bits of busy rings set,
  /// so that their writers need only read this line.
  std::array<std::atomic<std::uint64_t>, kSlotCount / 64> active_rings;
  std::atomic<std::uint32_t> is_asleep;   ///< Whoever clears this rings the owner's doorbell.
  std::atomic<std::uint32_t> wants_acks;  ///< Otherwise a plain ACK is not worth waking it for.

  /// A bit for each ring that the owner has had no memory to map, so that its writer does not wait.
  std::array<std::atomic<std::uint64_t>, kSlotCount / 64> unmapped_rings;

  // Written by the daemon.
  std::atomic<std::uint32_t> is_gone;
  std::atomic<std::uint32_t> fabric_version;  ///< Changes as processes and groups come and go.
};

/// What it takes to write to a process.
struct MailboxAccess {
  os::Descriptor file;
  os::Descriptor doorbell;
};

/// Who else is on the fabric.
class Directory {
 public:
  virtual ~Directory() = default;
  virtual Result<MailboxAccess> find_process(Slot slot) = 0;
  virtual SlotSet find_members(const Gid& group) = 0;
};

}  // namespace verbena
