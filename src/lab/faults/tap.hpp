#pragma once

#include <map>

#include "lab/faults/injector.hpp"
#include "protocol/wire/packet.hpp"

namespace verbena::faults {

/// A packet that can be kept for later.
struct Parcel {
  wire::Header header;
  Envelope envelope;
  std::vector<std::uint8_t> payload;
  std::uint32_t mtu = 0;
  bool is_inbound = false;
  bool is_wire = false;
  bool is_corrupt = false;
  std::string comment;
};

/// Where parcels go on to.
class Outlet {
 public:
  virtual ~Outlet() = default;
  virtual bool has_room() { return true; }
  virtual void deliver(Instant now, const Parcel& parcel) = 0;
};

class Recorder {
 public:
  virtual ~Recorder() = default;
  virtual void record(const Parcel& parcel) = 0;
};

/// Carries out what rules do to packets, and records packets as they go on or are lost.
/// It has no socket or clock.
class Tap {
 public:
  /// Senders are to wait while it holds this many. Beyond twice that, what it should hold is lost.
  static constexpr std::size_t kMaxHeld = 8192;

  /// `recorder` may be null.
  explicit Tap(Recorder* recorder) : recorder_{recorder} {}

  /// Whether a packet that no rule has struck may go round the tap.
  bool is_transparent() const { return recorder_ == nullptr && overtakable_.empty(); }
  bool has_room() const { return held_.size() < kMaxHeld; }

  /// `outlet` must last as long as the tap.
  void pass(Instant now, Parcel parcel, std::span<const Rule* const> strikes, Outlet& outlet);
  /// Lets go of the parcels that are due.
  void release(Instant now);
  Instant next_deadline() const { return held_.empty() ? kNever : held_.begin()->first; }

 private:
  struct Held {
    Parcel parcel;
    Outlet* outlet;
  };
  using Shelf = std::multimap<Instant, Held>;

  void emit(Instant now, const Parcel& parcel, Outlet& outlet);
  void emit_when_there_is_room(Instant now, Held held);

  Recorder* recorder_;
  Shelf held_;
  std::map<const Outlet*, Shelf::iterator> overtakable_;  ///< Each waits for the next to pass it.
};

}  // namespace verbena::faults
