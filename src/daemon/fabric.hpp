#pragma once

#include <map>
#include <optional>

#include "control/protocol.hpp"
#include "link/mailbox.hpp"

namespace verbena {

/// What the processes of one fabric share: their slots and named sets.
class Fabric {
 public:
  Result<Slot> join(MailboxAccess access);
  /// Releases all that the process held, and marks its mailbox so that its peers stop waiting.
  void leave(Slot slot);
  const MailboxAccess* find(Slot slot) const;

  Result<> enlist(Slot slot, const std::string& set, control::Condition condition);
  void withdraw(Slot slot, const std::string& set);
  SlotSet members(const std::string& set) const;

  /// Wakes every process to ask what has changed.
  void announce_news();

 private:
  struct Process {
    MailboxAccess access;
    os::Mapped<Mailbox> mailbox;
  };

  void announce_change();

  std::map<Slot, Process> processes_;
  Slot last_given_ = 0;

  std::map<std::string, SlotSet> sets_;
};

}  // namespace verbena
