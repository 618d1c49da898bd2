#pragma once

#include <optional>

#include "protocol/transport/retry_timer.hpp"
#include "protocol/transport/segmenter.hpp"

namespace verbena {

/// The sending half of a reliable queue pair: go-back-N over the send queue.
///
/// It numbers packets from zero in 64 bits, which never wrap, and turns them into PSNs at the edge:
///
///     acknowledged | in flight | sent before a rewind | not yet sent
///                  ^unacked_   ^next_                 ^highest_
class Requester final : public Sender {
 public:
  explicit Requester(QpContext& qp);
  Requester(const Requester&) = delete;
  Requester& operator=(const Requester&) = delete;
  ~Requester() override;

  bool has_work() const override;
  bool is_stalled() const override {
    return cursor_ != qp_.sends.tail() || failed_ || qp_.state() == IBV_QPS_SQD;
  }
  Destination destination() const override;
  Emitted poll_transmit(Instant now, SendWindow& window, wire::OutPacket& out) override;
  bool is_drained() const override { return qp_.sends.head() == started_; }
  void handle_response(Instant now, const wire::Packet& packet) override;
  void handle_notification(Instant now) override;
  void describe(QpSnapshot::Requester& out) const override;
  Instant next_deadline() const override;
  void handle_timeout(Instant now, bool peer_is_behind) override;

 private:
  using Sequence = std::uint64_t;

  /// A request that failed here. It completes in its turn, and nothing after it starts.
  struct LocalFailure {
    std::uint64_t index;
    CompletionError failure;
  };

  // Sending
  bool may_start(const SendWqe& wqe) const;
  void start(SendWqe& wqe, const SendWindow& window);
  Segment next_segment(const SendWqe& wqe, const SendWindow& window) const;
  Emitted note_sent(Instant now, const SendWqe& wqe, Segment segment, wire::Header& header);
  void fail_at_cursor(CompletionError failure);

  // Answers
  void handle_acknowledgement(Instant now, Sequence sequence, wire::Syndrome syndrome);
  void handle_rnr_nak(Instant now, wire::Syndrome syndrome);
  void handle_nak(Instant now, wire::Nak code);
  void handle_result(Instant now, const wire::Packet& packet);
  WqeResult store_result(const SendWqe& wqe, const wire::Packet& packet);
  bool acknowledge_before(Instant now, Sequence sequence);
  void advance(Instant now, Sequence sequence);
  void complete_finished();

  // Recovery
  void go_back();
  void recover_loss(Instant now, Counter cause);
  void give_up();
  std::string why_silent() const;
  void explain_long_wait();
  void release_window();

  Psn psn_of(Sequence sequence) const { return first_psn_ + static_cast<std::uint32_t>(sequence); }
  SendWqe& oldest() const { return qp_.sends[qp_.sends.head()]; }
  Duration timeout() const;

  QpContext& qp_;
  Psn first_psn_;
  SendWindow* window_ = nullptr;  ///< The one last sent through.

  Sequence unacked_ = 0;
  Sequence next_ = 0;
  Sequence highest_ = 0;
  std::uint64_t cursor_;   ///< The request that holds `next_`.
  std::uint64_t started_;  ///< Requests before this one have their place in the sequence.
  std::optional<LocalFailure> failed_;

  std::uint32_t rd_atomic_outstanding_ = 0;  ///< Read and atomic requests in flight.
  Volume in_flight_;
  bool was_marked_ = false;  ///< The latest response told of congestion.
  std::uint64_t cost_since_ack_request_ = 0;

  // Counts of messages that take a receive request at the peer.
  std::uint64_t receives_started_ = 0;
  std::uint64_t receives_completed_ = 0;
  std::optional<std::uint64_t> credit_limit_;

  RetryTimer timer_;
  Instant rnr_wait_ends_ = kNever;
  Duration rnr_waited_{};
  Duration rnr_wait_to_explain_ = 1s;
  bool has_explained_wait_ = false;
  std::uint8_t retries_ = 0;
  std::uint8_t rnr_retries_ = 0;
  bool is_probing_ = false;       ///< Send one packet, and wait for its answer.
  bool is_recovering_ = false;    ///< Has gone back; more signs of the same loss are old news.
  Sequence timed_ = 0;            ///< A packet whose round trip is being measured...
  Instant timed_since_ = kNever;  ///< ...if this is set.
};

}  // namespace verbena
