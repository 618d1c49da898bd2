#pragma once

#include <deque>
#include <set>

#include "protocol/wire/network_header.hpp"
#include "walk/cell.hpp"

namespace verbena::sim {

/// What the model may count on for one connection.
struct Promises {
  bool is_acknowledged;  ///< A request that has succeeded has been carried out.
  bool is_ordered;       ///< Messages arrive once and in order, until the connection fails.
  bool waits_for_receives;
  bool is_calm = true;  ///< Nothing has been done that excuses an error.
};

/// The program at one end of a connection. It posts random requests, each with buffers of its own,
/// and holds what it polls to a model that runs them once and in order.
class Party {
 public:
  Party(Network& network, Host& host, const Connection& connection, Promises& promises);

  void meet(Party& peer) { peer_ = &peer; }
  /// Has the peer's datagrams go to a group, of which this is the member.
  void join_group();

  // requests.cpp
  /// A request that is `doomed` has a wrong key, length or right.
  void post_request(bool is_doomed);
  void post_receives();
  void deregister_something();

  // completions.cpp
  void poll();
  bool is_busy() const { return end && !end->qp.sends.empty(); }
  /// Call before a reset or destruction, which ends requests with no completion.
  void forget_work();
  void destroy();
  /// Back from SQD or SQE, if it is there.
  void resume();
  /// Once the network is at rest.
  void check_delivery() const;
  /// Stops the queue pair, and checks that nothing is left over.
  void check_ending();

  std::optional<Endpoint> end;
  std::set<ibv_wr_opcode> succeeded;

 private:
  struct Request {
    std::uint64_t id;
    ibv_wr_opcode opcode;
    bool is_signaled = false;
    bool is_doomed = false;
    Cell* local = nullptr;
    Cell* remote = nullptr;
    std::size_t version = 0;  ///< That it leaves `remote` at.
    Data result;              ///< Of a read or an atomic.
    Cell* window = nullptr;   ///< That it binds or invalidates.
  };
  /// A request as its receiver is to see it.
  struct Message {
    ibv_wr_opcode opcode;
    std::uint32_t trailer;
    Data contents;
    Cell* window;
  };
  struct Receive {
    std::uint64_t id;
    Cell* landing;
  };

  // requests.cpp
  Cell& new_cell(std::uint32_t size, unsigned access = kAllAccess, PdNumber domain = kDomain);
  Cell& cell_for(std::uint32_t size, bool is_doomed, unsigned needs);
  std::vector<ibv_sge> in_pieces(const Cell& cell, std::uint32_t size, unsigned most);
  ibv_wr_opcode pick_opcode();
  std::uint32_t pick_size(ibv_wr_opcode opcode);
  Cell* pick_old_target(ibv_wr_opcode opcode);
  void post_receive(std::uint32_t size);
  void prepare_window(Request& request, ibv_send_wr& posted);
  std::vector<ibv_sge> prepare_transfer(Request& request, ibv_send_wr& posted);
  void prepare_remote_access(Request& request, ibv_send_wr& posted, std::uint32_t size);

  // completions.cpp
  void check_send(const ibv_wc& completion);
  void check_success(const Request& request);
  void check_receive(const ibv_wc& completion);
  bool is_message(const Message& message, const ibv_wc& completion, Bytes landed) const;

  std::uint32_t prefix_size() const { return type_ == IBV_QPT_UD ? wire::kGrhSize : 0; }

  Network& network_;
  Random& random_;
  Host& host_;
  Promises& promises_;
  ibv_qp_type type_;
  Party* peer_ = nullptr;
  std::deque<Cell> cells_;
  std::uint64_t next_id_ = 0;

  std::deque<Request> requests_;
  std::deque<Receive> receives_;
  std::deque<Message> awaited_;  ///< Where there is no order, all that have ever been sent.
  bool has_failed_ = false;

  Cell* last_target_ = nullptr;
  std::vector<Cell*> windows_;  ///< Those that are bound, for the peer to use.
  ibv_mw window_handle_{};
  ibv_mr region_handle_{};
  std::optional<AddressHandle> way_to_group_;
};

}  // namespace verbena::sim
