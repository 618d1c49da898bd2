#pragma once

#include "simulator/network.hpp"

namespace verbena::sim {

struct Connection {
  ibv_qp_type type = IBV_QPT_RC;
  ibv_mtu mtu = IBV_MTU_1024;
  std::uint32_t first_psn = 0x100;
  std::uint8_t timeout = 14;
  std::uint8_t retry_cnt = 7;
  std::uint8_t rnr_retry = 7;
  std::uint8_t min_rnr_timer = 12;
  std::uint8_t read_depth = 16;
  std::uint32_t queue_depth = 64;
  std::uint32_t buffer_size = 256 * KiB;
  bool has_srq = false;  ///< An XRC receive QP always has.
};

inline constexpr PdNumber kDomain{1};
inline constexpr unsigned kAllAccess = IBV_ACCESS_LOCAL_WRITE | kRemoteAccess;
inline constexpr std::uint32_t kQkey = 0x1234;
inline constexpr std::uint32_t kSrqNumber = 7;

using Data = std::vector<std::uint8_t>;
Data random_bytes(std::uint32_t size, std::uint64_t seed);

/// Throws for a step that a test needs but is not about.
void require(const Result<>& result);

/// A stretch of an endpoint's buffer.
struct Range {
  std::uint32_t offset = 0;
  std::uint32_t size = 0;
};

/// A queue pair with a CQ and a registered buffer, used as a program would use them.
class Endpoint final : EventTarget {
 public:
  Endpoint(Host& on, const Connection& connection);
  ~Endpoint() override;

  /// Takes it from RESET to RTS. `alter` may change the attributes first.
  void connect(const Endpoint& peer, const std::function<void(ibv_qp_attr&)>& alter = {});
  /// Has requests name the peer's buffer, for a connection that is made some other way.
  void aim_at(const Endpoint& peer);
  Result<> modify(const ibv_qp_attr& change, unsigned mask);
  Result<> move_to(ibv_qp_state state) { return modify({.qp_state = state}, IBV_QP_STATE); }
  static ibv_ah_attr path_to(const Endpoint& peer, std::uint8_t gid_index = 0);

  ibv_sge sge(Range range) const;
  /// A signaled request, from or to `remote_offset` in the peer's buffer. It has no buffers yet.
  ibv_send_wr request(ibv_wr_opcode opcode, std::uint32_t remote_offset = 0) const;
  Result<> post(ibv_send_wr request, std::vector<ibv_sge> buffers);
  /// To or from the same place in the peer's buffer.
  Result<> post(ibv_wr_opcode opcode, Range range) {
    return post(request(opcode, range.offset), {sge(range)});
  }
  Result<> post_receive(std::vector<ibv_sge> buffers, std::uint64_t wr_id = 0);

  std::vector<ibv_wc> poll();
  std::vector<ibv_wc_status> statuses();
  MutableBytes bytes(Range range) { return MutableBytes{buffer}.subspan(range.offset, range.size); }

  Host& host;
  const Connection settings;
  Data buffer;  ///< Random at first.
  const std::uint32_t key;
  std::vector<ibv_event_type> events;
  CompletionQueue cq;
  ReceiveQueue srq;
  const XrcSrqs srqs{{kSrqNumber, {&srq, &cq}}};
  QueuePair qp;

 private:
  void on_async_event(ibv_event_type type) override { events.push_back(type); }

  // Of the peer, which may be gone.
  std::uint64_t peer_buffer_ = 0;
  std::uint32_t peer_key_ = 0;
  Qpn peer_qpn_ = 0;
  std::unique_ptr<AddressHandle> way_to_peer_;
};

/// Two hosts, with one queue pair each.
struct Pair : Network {
  explicit Pair(const Connection& connection = {}, const LinkConditions& link = {},
                std::uint64_t seed = 1)
      : Network{seed, link}, a{add_host(), connection}, b{add_host(), connection} {}

  Pair& connect() {
    a.connect(b);
    b.connect(a);
    return *this;
  }

  /// Loses the `nth` packet, counting from zero, that an endpoint sends.
  void drop_once(const Endpoint& from, unsigned nth);
  std::vector<Sighting> sent_by(const Endpoint& from) const;

  Endpoint a;
  Endpoint b;
};

}  // namespace verbena::sim
