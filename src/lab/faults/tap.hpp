#pragma once

#include <map>
#include <memory>

#include "lab/faults/injector.hpp"
#include "protocol/wire/packet.hpp"

namespace verbena::faults {

/// A packet that can be kept for later.
struct StoredPacket {
  wire::Header header;
  AddressVector av;
  std::vector<std::uint8_t> payload;
  std::uint32_t mtu = 0;
  bool is_inbound = false;
  bool is_wire = false;
  bool is_corrupt = false;
  std::string comment;
};

/// Where packets go on to.
class PacketSink : public std::enable_shared_from_this<PacketSink> {
 public:
  virtual ~PacketSink() = default;
  virtual bool has_room(const StoredPacket& /*stored*/) { return true; }
  virtual void deliver(Instant now, const StoredPacket& stored) = 0;
};

class Recorder {
 public:
  virtual ~Recorder() = default;
  virtual void record(const StoredPacket& stored) = 0;
};

/// Carries out what rules do to packets, and records packets as they go on or are lost.
/// It has no socket or clock.
class Tap {
 public:
  /// Senders are to wait while it holds this many. Beyond twice that, what it should hold is lost.
  static constexpr std::size_t kMaxHeld = 8192;

  /// `recorder` may be null.
  explicit Tap(Recorder* recorder) : recorder_{recorder} {}

  /// Whether a packet that no rule has fired on may bypass the tap.
  bool is_transparent() const { return recorder_ == nullptr && overtakable_.empty(); }
  bool has_room() const { return held_.size() < kMaxHeld; }

  /// `sink` must last as long as the tap, unless a shared_ptr owns it.
  void pass(Instant now, StoredPacket stored, std::span<const Rule* const> fired, PacketSink& sink);
  /// Lets go of the packets that are due.
  void release(Instant now);
  Instant next_deadline() const { return held_.empty() ? kNever : held_.begin()->first; }

 private:
  struct Held {
    StoredPacket stored;
    PacketSink* sink;
    std::shared_ptr<PacketSink> owner = sink->weak_from_this().lock();
  };
  using DelayQueue = std::multimap<Instant, Held>;

  void emit(Instant now, const StoredPacket& stored, PacketSink& sink);
  void emit_when_there_is_room(Instant now, Held held);

  Recorder* recorder_;
  DelayQueue held_;
  /// Reordered packets. Each waits for the next packet to its sink.
  std::map<const PacketSink*, DelayQueue::iterator> overtakable_;
};

}  // namespace verbena::faults
