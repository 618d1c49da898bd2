#pragma once

#include "base/counters.hpp"
#include "protocol/verbs/qp_attributes.hpp"
#include "protocol/verbs/qp_snapshot.hpp"
#include "protocol/verbs/receive_queue.hpp"
#include "protocol/verbs/send_queue.hpp"

namespace verbena {

/// What a queue pair is made of.
struct QpParts {
  ibv_qp_type type;
  const Port& port;
  Dma& dma;
  Notifier& notifier;
  EventTarget& events;
  PdNumber domain{};
  ibv_qp_cap capacity{};
  bool signal_all = false;
  bool expects_flushes = false;  ///< Stopping it is how its connection ends, and needs no word.
  CompletionQueue* send_cq = nullptr;
  CompletionQueue* receive_cq = nullptr;
  ReceiveQueue* srq = nullptr;
  const XrcSrqs* xrc_srqs = nullptr;
  std::pmr::memory_resource* storage = nullptr;
};

/// Why a work request did not succeed.
struct CompletionError {
  ibv_wc_status status;
  std::string reason;
};

/// A queue pair's state and queues, which its requester and responder share: what a card keeps in
/// its QP context. It turns outcomes into completions, flushes and events.
/// The engine's lock guards it.
class QpContext : public QpParts {
 public:
  explicit QpContext(const QpParts& parts);

  Qpn number = 0;
  std::uint32_t ordinal = 0;  ///< 1 for the first that the process created.
  QpAttributes attributes;
  SendQueue sends;
  Counters counters;
  Counters* port_counters = nullptr;
  PeerQuery* peer_query = nullptr;
  std::string last_error;
  std::string last_fault;  ///< The rule that last lost a packet of it, or made it fail.
  /// What a fault rule does to the packet that is being handled.
  struct InjectedError {
    bool finds_no_receive = false;
    ibv_wc_status receive_status = IBV_WC_SUCCESS;
  };
  InjectedError injected;

  ibv_qp_state state() const { return attributes.qp_state; }
  bool can_receive() const { return state() >= IBV_QPS_RTR && state() <= IBV_QPS_SQE; }
  bool can_send() const { return state() == IBV_QPS_RTS || state() == IBV_QPS_SQD; }
  bool is_reliable() const { return type != IBV_QPT_UC && type != IBV_QPT_UD; }
  std::uint32_t mtu() const {
    return mtu_bytes(type == IBV_QPT_UD ? port.mtu : attributes.path_mtu);
  }
  std::uint16_t pkey() const { return port.pkeys[attributes.pkey_index]; }

  /// "QP 0x10020 at 192.0.2.1": the other end, for a person.
  std::string peer() const;

  std::string fault_reason() const { return text("the fault rule \"{}\" says so", last_fault); }
  PeerState peer_state() const {
    return peer_query != nullptr ? peer_query->read_peer_state(*this) : PeerState{};
  }

  void count(Counter counter, std::uint64_t amount = 1) {
    counters[counter] += amount;
    (*port_counters)[counter] += amount;
  }
  /// Counts a dropped packet, and says whether it is the first of its kind, worth explaining.
  bool count_first(Counter counter) {
    count(counter);
    return counters[counter] == 1;
  }
  void raise(ibv_event_type event) { notifier.raise(events, event); }

  Result<> post_send(const ibv_send_wr& request);
  Result<> post_receive(const ibv_recv_wr& request);

  /// The oldest send request has succeeded.
  void complete_send();
  /// The oldest send request has failed, which stops the send queue or the whole queue pair.
  void fail_send(const CompletionError& failure);
  /// No request that was started before SQD is still outstanding.
  void note_drained();

  /// Where a message lands. Only XRC packets name an SRQ, and they may name one that is not there.
  ReceiveTarget receive_target(std::uint32_t srq_number);
  /// The receive request for the message that is arriving, if one is posted. The queue pair holds
  /// it until it completes; if the message is abandoned, the next one gets it.
  const Receive* claim_receive(std::uint32_t srq_number);
  bool holds_receive() const { return holds_receive_; }
  void complete_receive(ibv_wc wc, bool solicited);
  /// Completes the claimed receive request in error, and stops the queue pair.
  void fail_receive(const CompletionError& failure);

  /// Stops the queue pair for a fault that no completion can report.
  void fail(ibv_event_type event, std::string_view reason);
  /// Goes to ERR at the program's request.
  void stop();
  /// Flushes what has been posted to a stopped queue, and acts on an overrun CQ.
  void settle() {
    if (state() >= IBV_QPS_SQE || overrun_cq_ != nullptr) [[unlikely]]
      settle_errors();
  }
  /// Forgets all requests and removes their completions, for RESET or destruction.
  void discard_work();

 private:
  void push(CompletionQueue& queue, Completion completion, bool solicited = false);
  void enter(ibv_qp_state error_state, std::string_view what);
  std::uint32_t flush();
  void settle_errors();

  ReceiveQueue own_receives_;
  bool holds_receive_ = false;
  std::uint32_t held_from_srq_ = 0;
  Receive held_receive_;
  const CompletionQueue* overrun_cq_ = nullptr;
  bool has_explained_late_posts_ = false;
};

}  // namespace verbena
