#include "daemon/fabric.hpp"

#include <sys/eventfd.h>

namespace verbena {

Result<Slot> Fabric::join(MailboxAccess access) {
  if (processes_.size() > kLastSlot - kFirstSlot) {
    return refuse(EUSERS,
                  "{} processes have a device open, which is all that a fabric takes; "
                  "put independent jobs on their own with --fabric",
                  processes_.size());
  }
  VERBENA_CHECK(os::check_sealed(access.file.get(), Mailbox::kFileSize));
  auto mailbox = os::map<Mailbox>(access.file.get());
  VERBENA_CHECK(mailbox);
  // Slots go round, so that late packets for a dead process seldom find a new one in its place.
  do {
    last_given_ = last_given_ == kLastSlot ? kFirstSlot : static_cast<Slot>(last_given_ + 1);
  } while (processes_.contains(last_given_));
  processes_.emplace(last_given_, Process{std::move(access), std::move(*mailbox)});
  announce_change();
  return last_given_;
}

void Fabric::leave(Slot slot) {
  processes_.extract(slot).mapped().mailbox->is_gone = 1;
  for (auto& [name, members] : sets_) members.reset(slot);
  std::erase_if(sets_, [](const auto& each) { return each.second.none(); });
  announce_change();
}

const MailboxAccess* Fabric::find(Slot slot) const {
  const auto found = processes_.find(slot);
  return found == processes_.end() ? nullptr : &found->second.access;
}

Result<> Fabric::enlist(Slot slot, const std::string& set, control::Condition condition) {
  const bool exists = sets_.contains(set);
  if (exists && condition == control::Condition::must_be_new)
    return refuse(EEXIST, "{} exists", set);
  if (!exists && condition == control::Condition::must_exist)
    return refuse(ENOENT, "there is no {}", set);
  sets_[set].set(slot);
  announce_change();
  return {};
}

void Fabric::withdraw(Slot slot, const std::string& set) {
  if (sets_[set].reset(slot).none()) sets_.erase(set);
  announce_change();
}

SlotSet Fabric::members(const std::string& set) const {
  const auto found = sets_.find(set);
  return found == sets_.end() ? SlotSet{} : found->second;
}

void Fabric::announce_change() {
  for (auto& [slot, process] : processes_) ++process.mailbox->fabric_version;
}

void Fabric::announce_news() {
  for (auto& [slot, process] : processes_) {
    ++process.mailbox->news_version;
    eventfd_write(process.access.doorbell.get(), 1);
  }
}

}  // namespace verbena
