#include "fabric/daemon/fabric.hpp"

#include <sys/eventfd.h>

namespace verbena {

namespace {

constexpr std::size_t kDepartedRemembered = 8;

}  // namespace

Result<Slot> Fabric::join(MailboxAccess access, Status status) {
  if (processes_.size() > kLastSlot - kFirstSlot) {
    return refuse(EUSERS,
                  "{} processes have a device open, which is all that a fabric takes; "
                  "put independent jobs on their own with --fabric",
                  processes_.size());
  }
  VERBENA_CHECK(os::check_sealed(access.file.get(), Mailbox::kFileSize));
  auto mailbox = os::map<Mailbox>(access.file.get());
  VERBENA_CHECK(mailbox);
  VERBENA_CHECK(os::check_sealed(status.control_page.get(), sizeof(control::ControlPage)));
  VERBENA_TRY(control_page, os::map<control::ControlPage>(status.control_page.get()));
  // Slots go round, so that late packets for a dead process seldom find a new one in its place.
  do {
    last_given_ = last_given_ == kLastSlot ? kFirstSlot : static_cast<Slot>(last_given_ + 1);
  } while (processes_.contains(last_given_));
  processes_.emplace(last_given_, Process{std::move(access), std::move(status), std::move(*mailbox),
                                          std::move(control_page)});
  announce_change();
  return last_given_;
}

void Fabric::leave(Slot slot) {
  Process process = std::move(processes_.extract(slot).mapped());
  process.mailbox->is_gone = process.control_page->is_gone = 1;
  control::SharedCounters::add(process.status.shared_counters, counters_of_departed_);
  process.mailbox.reset();
  process.access.file = {};
  departed_.emplace_front(slot, std::move(process));
  if (departed_.size() > kDepartedRemembered) departed_.pop_back();

  for (auto& [name, members] : sets_) members.reset(slot);
  std::erase_if(sets_, [](const auto& each) { return each.second.none(); });
  announce_change();
}

const MailboxAccess* Fabric::find(Slot slot) const {
  const auto found = processes_.find(slot);
  return found == processes_.end() ? nullptr : &found->second.access;
}

const Fabric::Process* Fabric::find_recent(Slot slot) const {
  if (const auto found = processes_.find(slot); found != processes_.end()) return &found->second;
  const auto found = std::ranges::find(departed_, slot, &std::pair<Slot, Process>::first);
  return found == departed_.end() ? nullptr : &found->second;
}

SlotSet Fabric::slots() const {
  SlotSet taken;
  for (const auto& [slot, process] : processes_) taken.set(slot);
  return taken;
}

control::SharedCounters::Sums Fabric::counters() const {
  control::SharedCounters::Sums sums = counters_of_departed_;
  for (const auto& [slot, process] : processes_)
    control::SharedCounters::add(process.status.shared_counters, sums);
  return sums;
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

void Fabric::request_reload() {
  for (auto& [slot, process] : processes_) {
    ++process.control_page->reload.asked;
    eventfd_write(process.access.wakeup.get(), 1);
  }
}

}  // namespace verbena
