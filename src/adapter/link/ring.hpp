#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "protocol/wire/packet.hpp"

namespace verbena {

/// Packets from one process to another, in shared memory, with one writer and one reader.
///
/// A cell's stamp says that it is filled, so a small packet crosses between cores in one cache
/// line. A large payload goes in the bulk area, which small traffic never touches.
struct Ring {
  static constexpr std::uint32_t kCells = 128;
  static constexpr std::uint32_t kBulkBytes = 1 * MiB;
  static constexpr std::uint32_t kLine = 64;

  struct alignas(kLine) Cell {
    /// A packet's address vector is sent, in a cell of its own, only when it differs from the last.
    enum class Kind : std::uint8_t { packet, av, corrupt };
    struct Label {
      Kind kind;
      std::uint8_t mtu_log2;
      std::uint16_t bulk_line;  ///< Where the payload starts, if it does not fit behind the header.
      std::uint32_t payload_size;
    };

    std::atomic<std::uint32_t> stamp;  ///< The number of cells written, this one included.
    Label label;
    std::array<std::uint8_t, 244> bytes;
  };

  // The reader's progress. Counters that are written apart lie two cache lines apart, because
  // processors fetch lines in pairs.
  alignas(2 * kLine) std::atomic<std::uint32_t> consumed;
  std::atomic<std::uint32_t> answered;  ///< Consumed, and what they called for has been sent.
  alignas(2 * kLine) std::atomic<std::uint32_t> writer_waits;

  alignas(2 * kLine) std::array<Cell, kCells> cells;
  /// A payload that starts near the end runs on into the slack, so that none is ever split.
  std::array<std::uint8_t, kBulkBytes + GatherList::kMaxSize> bulk;
};

static_assert(sizeof(Ring::Cell) == 256 && std::atomic<std::uint32_t>::is_always_lock_free);

class RingWriter {
 public:
  /// Carries on after what an earlier owner of this process's slot may have left.
  explicit RingWriter(Ring& ring);

  /// Whether any packet would fit or, if `is_small`, one with no payload.
  bool has_room(bool is_small);
  /// There must be room.
  void write(const wire::OutPacket& packet);
  /// Shows the reader what has been written. One on our heels would take each line from us twice.
  void publish();

  std::uint32_t written() const { return written_; }
  bool is_answered(std::uint32_t mark) const;

 private:
  bool fits(bool is_small) const;
  Ring::Cell& take_cell();

  Ring& ring_;
  std::uint32_t consumed_;  ///< As last seen; looking costs a cache miss.
  std::uint32_t written_;
  std::uint32_t published_;
  std::uint32_t bulk_written_ = Ring::kBulkBytes;
  std::array<std::uint32_t, Ring::kCells> bulk_written_before_{};
  std::optional<AddressVector> av_;
};

/// Trusts nothing in the ring: the writer may be broken, and may change a cell while it is read.
class RingReader {
 public:
  enum class Found : std::uint8_t { nothing, packet, corrupt, garbage };

  explicit RingReader(Ring& ring) : ring_{ring} {}

  bool has_pending() const {
    return ring_.cells[consumed_ % Ring::kCells].stamp.load(std::memory_order_acquire) ==
           consumed_ + 1;
  }
  /// Unless it finds nothing, follow it with pop() when done with the packet.
  Found peek(wire::Packet& packet);
  void pop() { ring_.consumed.store(++consumed_, std::memory_order_release); }
  /// Speeds up a burst, but takes cells from a writer that is only just ahead.
  void fetch_ahead();
  void mark_answered() { ring_.answered.store(consumed_, std::memory_order_release); }
  /// Whether the writer has asked to be woken when there is room. Asking clears the request.
  bool writer_waits();

 private:
  Ring& ring_;
  std::uint32_t consumed_ = 0;
  std::uint32_t fetched_ = 0;
  AddressVector av_;
};

}  // namespace verbena
