#pragma once

#include <atomic>

#include "os/doorbell.hpp"
#include "os/shared_memory.hpp"
#include "protocol/verbs/limits.hpp"
#include "protocol/verbs/qp_snapshot.hpp"

namespace verbena::control {

/// A request that anyone may make, and a process fulfils when its doorbell wakes it.
struct Errand {
  std::atomic<std::uint32_t> asked;
  std::atomic<std::uint32_t> done;

  bool is_pending() const { return asked != done; }
  void run_if_pending(auto action) {
    if (const std::uint32_t latest = asked; latest != done) action(), done = latest;
  }
};

/// Where a process shows itself to its peers and to `verbena status`. It is a sparse shared file,
/// and nothing is written there until someone asks or a connection fails. Nobody waits for long.
struct Board {
  /// One queue pair that a peer wonders about.
  struct Inquiry {
    std::atomic<Qpn> question;
    std::atomic<std::uint32_t> edition;  ///< Odd while the answer is being written.
    bool exists;
    QpSnapshot answer;
  };
  struct Device {
    FixedText<64> name;
    FixedText<16> link;
    FixedText<64> address;
    bool is_up;
    bool is_unplugged;
    std::uint32_t mtu;
  };
  /// All that the process has.
  struct Census {
    FixedText<2048> faults;
    std::array<Device, limits::kDevices> devices;
    std::uint32_t qp_count;
    std::array<QpSnapshot, limits::kQueuePairs> qps;
  };

  Errand take_news;  ///< Ask the daemon for the ports and the fault rules.
  Errand answer_inquiries;
  Errand take_census;
  std::atomic<std::uint32_t> is_gone;
  FixedText<32> command;
  std::array<Inquiry, 32> inquiries;
  Census census;

  Inquiry& inquiry_about(Qpn qpn) { return inquiries[qpn % inquiries.size()]; }
};

/// Another process's board.
struct BoardAccess {
  pid_t pid;
  os::Mapped<Board> board;
  os::Doorbell doorbell;
  os::Descriptor tally;

  void ask(Errand Board::*errand) const {
    ++((*board).*errand).asked;
    doorbell.ring();
  }
};

}  // namespace verbena::control
