#pragma once

#include "protocol/transport/queue_pair.hpp"

namespace verbena {

/// What one step got done.
struct Progress {
  bool has_worked = false;
  bool served_one_sided = false;  ///< A request came that the program will never hear of.

  Progress& operator|=(Progress other) {
    return *this = {has_worked || other.has_worked, served_one_sided || other.served_one_sided};
  }
};

/// Whether a worker is sure to take another step soon. If it is, work may wait for that step, to
/// share a system call or to give the program its turn. Otherwise all that can be done must be.
enum class Pace : std::uint8_t { polling, thorough };

/// What executes the queue pairs of one worker: InfiniBand's transport services, or iWARP.
/// The worker's lock guards it, and nothing in it blocks.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void add(QueuePair& qp) = 0;
  virtual void remove(QueuePair& qp) = 0;
  /// Applies attributes that `qp.attributes.changed()` has returned.
  virtual void modify(const Clock& clock, QueuePair& qp, const QpAttributes& next) = 0;
  /// Does what a card would have done long before the queue pair goes to state `next`. Returns
  /// false if it is to be called again after another step.
  virtual bool prepare_for(const Clock& clock, QueuePair& qp, ibv_qp_state next) = 0;
  /// The send queue has new requests, or the queue pair has failed.
  virtual void ring_doorbell(const Clock& clock, QueuePair& qp, Pace pace) = 0;
  /// A port, or the fault rules, have changed.
  virtual void reload() = 0;

  /// Receives a batch, runs the timers and sends a batch.
  virtual Progress step(const Clock& clock, Pace pace) = 0;

  // When the next step is due.

  virtual Instant next_deadline() const = 0;
  /// A descriptor that becomes readable then, or -1.
  virtual int fd() const { return -1; }
  /// Whether shared memory has something for it now.
  virtual bool has_input() const { return false; }
  /// Whether more than completions hangs on the next acknowledgement.
  virtual bool is_stalled() const { return false; }
};

}  // namespace verbena
