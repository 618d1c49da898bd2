#pragma once

#include <deque>
#include <map>
#include <optional>

#include "adapter/link/mailbox.hpp"
#include "fabric/control/board.hpp"
#include "fabric/control/protocol.hpp"
#include "fabric/control/tally.hpp"

namespace verbena {

/// What the processes of one fabric share: their slots and named sets.
class Fabric {
 public:
  /// What a process shows of itself.
  struct Exhibit {
    pid_t pid;
    os::Descriptor board;
    os::Descriptor tally;
  };
  struct Process {
    MailboxAccess access;
    Exhibit exhibit;
    os::Mapped<Mailbox> mailbox;
    os::Mapped<control::Board> board;
  };

  Result<Slot> join(MailboxAccess access, Exhibit exhibit);
  /// Releases all that the process held, and marks its mailbox so that its peers stop waiting.
  void leave(Slot slot);
  const MailboxAccess* find(Slot slot) const;
  /// Also one of the last few that have left, since a peer may wonder what became of it.
  const Process* find_recent(Slot slot) const;
  SlotSet slots() const;
  /// Of all the processes that there have been.
  control::Tally::Sums counters() const;

  Result<> enlist(Slot slot, const std::string& set, control::Condition condition);
  void withdraw(Slot slot, const std::string& set);
  SlotSet members(const std::string& set) const;

  /// Wakes every process to ask what has changed.
  void announce_news();

 private:
  void announce_change();

  std::map<Slot, Process> processes_;
  std::deque<std::pair<Slot, Process>> departed_;
  control::Tally::Sums counters_of_departed_;
  Slot last_given_ = 0;

  std::map<std::string, SlotSet> sets_;
};

}  // namespace verbena
