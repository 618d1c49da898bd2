#pragma once

#include <deque>
#include <map>
#include <optional>

#include "adapter/link/mailbox.hpp"
#include "fabric/control/control_page.hpp"
#include "fabric/control/protocol.hpp"
#include "fabric/control/shared_counters.hpp"

namespace verbena {

/// What the processes of one fabric share: their slots and named sets.
class Fabric {
 public:
  /// What a process shows of itself.
  struct Status {
    pid_t pid;
    os::Descriptor control_page;
    os::Descriptor shared_counters;
  };
  struct Process {
    MailboxAccess access;
    Status status;
    os::Mapped<Mailbox> mailbox;
    os::Mapped<control::ControlPage> control_page;
  };

  Result<Slot> join(MailboxAccess access, Status status);
  /// Releases all that the process held, and marks its mailbox so that its peers stop waiting.
  void leave(Slot slot);
  const MailboxAccess* find(Slot slot) const;
  /// Also one of the last few that have left, since a peer may wonder what became of it.
  const Process* find_recent(Slot slot) const;
  SlotSet slots() const;
  /// Of all the processes that there have been.
  control::SharedCounters::Sums counters() const;

  Result<> enlist(Slot slot, const std::string& set, control::Condition condition);
  void withdraw(Slot slot, const std::string& set);
  SlotSet members(const std::string& set) const;

  /// Wakes every process to ask what has changed.
  void request_reload();

 private:
  void announce_change();

  std::map<Slot, Process> processes_;
  std::deque<std::pair<Slot, Process>> departed_;
  control::SharedCounters::Sums counters_of_departed_;
  Slot last_given_ = 0;

  std::map<std::string, SlotSet> sets_;
};

}  // namespace verbena
