#pragma once

#include <algorithm>

#include "base/time.hpp"

namespace verbena {

/// Times a requester's wait for an answer. Programs ask for long timeouts, so it first calls for
/// probes, after a few round trips and then at doubling intervals. Only the timeout costs a retry.
class RetryTimer {
 public:
  /// A QP's timeout attribute as a duration, no shorter than the link allows. Zero is for ever.
  static constexpr Duration timeout_for(std::uint8_t attribute, Duration floor) {
    return attribute == 0 ? Duration::zero()
                          : std::max<Duration>(4096ns * (1LL << attribute), floor);
  }

  int probes() const { return probes_; }
  Duration round_trip() const { return round_trip_; }
  Instant deadline() const { return std::min(probe_at_, timeout_at_); }

  /// Something is in flight where nothing was. A timeout that is running keeps running.
  void start(Instant now, Duration timeout) {
    const Duration least = wary_trips_ > 0 && probes_ == 0 ? kWaryProbe : kFirstProbe;
    const Duration wait = std::max(least, 4 * round_trip_) * (1 << probes_);
    probe_at_ = now + std::min(wait, kLastProbe);
    if (timeout == Duration::zero()) return;
    timeout_at_ = timeout_at_ == kNever ? now + timeout : std::max(timeout_at_, now + kFirstProbe);
  }

  /// The peer has answered.
  void clear() {
    probe_at_ = timeout_at_ = kNever;
    probes_ = 0;
  }

  /// The deadline has passed. Returns whether it was the timeout, and not just time for a probe.
  bool expire(Instant now) {
    probes_ = std::min(probes_ + 1, kMaxDoublings);
    probe_at_ = kNever;
    if (now < timeout_at_) return false;
    timeout_at_ = kNever;
    return true;
  }

  /// The time so far was not the network's fault: start again.
  void forgive(Instant now, Duration timeout) {
    probes_ = std::min(probes_ + 1, kMaxDoublings);
    timeout_at_ = kNever;
    start(now, timeout);
  }

  /// For a while, silence is likelier to be another loss than a peer that waits for a CPU.
  void note_loss() { wary_trips_ = kWaryTrips; }

  void add_round_trip(Duration sample) {
    wary_trips_ = std::max(wary_trips_ - 1, 0);
    late_answers_ = 0;
    round_trip_ += (sample - round_trip_) / 8;
  }

  /// An answer came only after a probe, so it cannot be timed. The path may simply be slow, and
  /// then only a longer wait will let one be.
  void note_late_answer() {
    if (probes_ > 0 && ++late_answers_ > 2)
      round_trip_ = std::min(2 * std::max(round_trip_, kFirstProbe / 4), kLastProbe);
  }

 private:
  static constexpr Duration kFirstProbe = 2ms;
  static constexpr Duration kLastProbe = 1s;
  static constexpr int kMaxDoublings = 9;
  static constexpr Duration kWaryProbe = 300us;
  static constexpr int kWaryTrips = 256;

  Instant probe_at_ = kNever;
  Instant timeout_at_ = kNever;
  Duration round_trip_{};
  int probes_ = 0;
  int late_answers_ = 0;
  int wary_trips_ = 0;
};

}  // namespace verbena
