#pragma once

#include "fabric/daemon/answer.hpp"
#include "fabric/daemon/ucma/port_table.hpp"
#include "protocol/wire/mpa.hpp"

namespace verbena::ucma {

/// Connection management for iWARP: TCP connections, and the MPA greetings on them. Once a
/// connection is agreed its process gets the socket, and the daemon only watches for its end.
class TcpCalls {
 public:
  TcpCalls(EventLoop& loop, const PortTable& ports) : loop_{loop}, ports_{ports} {}

  /// On each of the id's addresses on which it does not listen yet.
  Result<> listen(Identifier& id);
  Result<> connect(Identifier& id);
  Result<> accept(Identifier& id, std::uint64_t uid, Answer& answer);
  Result<> reject(Identifier& id, Bytes private_data);
  Result<> disconnect(Identifier& id);
  void forget(Identifier& id);

  /// The program is about to hear of an event. Adds what its queue pair must know first.
  void brief(const Identifier& id, EventType event, Answer& answer);

  void handle_timeouts(Instant now);
  Instant next_deadline() const { return next_deadline_; }

 private:
  using StartupFrame = wire::mpa::StartupFrame;

  struct Call {
    enum class State : std::uint8_t {
      listening,
      dialing,
      refused,  ///< It is to dial again.
      hearing,
      offered,
      agreed,
      handed_over,
      over
    };

    Identifier* id;  ///< Until its greeting has come, an incoming call is its listener's.
    os::Descriptor socket;
    State state;
    Instant deadline = kNever;
    std::vector<std::uint8_t> heard;
    StartupFrame ours;
    StartupFrame theirs;
    std::optional<EventLoop::Watch> watch;
  };
  using Calls = std::multimap<const Identifier*, Call>;

  Calls::iterator add(Identifier& id, os::Descriptor socket);
  void enter(Calls::iterator call, Call::State state);
  Result<Calls::iterator> find_offered(const Identifier& id);
  void set_deadline(Call& call, Duration wait);
  void dial(Calls::iterator call);
  void hand_over(Calls::iterator call, Answer& answer);
  void on_ready(Calls::iterator call);
  void answer_ring(Call& listener);
  void hear(Calls::iterator call);
  void offer(Calls::iterator call);
  void conclude(Calls::iterator call);
  void end(Calls::iterator call, int error);
  void fail(Calls::iterator call, int error);

  EventLoop& loop_;
  const PortTable& ports_;
  Calls calls_;
  Instant next_deadline_ = kNever;  ///< It may be early.
};

}  // namespace verbena::ucma
