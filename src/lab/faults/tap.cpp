#include "lab/faults/tap.hpp"

namespace verbena::faults {
namespace {

/// A reordered packet goes after the next one or, if none comes, before its sender would probe.
constexpr Duration kWaitToBeOvertaken = 1ms;
constexpr Duration kWaitForRoom = 100us;

constexpr auto kParticiples = std::to_array<std::string_view>(
    {"dropped", "duplicated", "reordered", "corrupted", "marked", "delayed"});

}  // namespace

void Tap::pass(Instant now, Parcel parcel, std::span<const Rule* const> strikes, Outlet& outlet) {
  const auto has = [&](Action action) {
    return std::ranges::count(strikes, action, &Rule::action) > 0;
  };
  const bool is_lost = has(Action::drop) || held_.size() >= 2 * kMaxHeld;
  Duration delay{};
  for (const Rule* rule : strikes) {
    if (rule->action > Action::delay || (is_lost && rule->action != Action::drop)) continue;
    append_listed(parcel.comment,
                  text("{} by the rule \"{}\"",
                       kParticiples[static_cast<std::size_t>(rule->action)], rule->text));
    delay += rule->delay;
  }
  if (is_lost) return recorder_ != nullptr ? recorder_->record(parcel) : void();

  parcel.is_corrupt = has(Action::corrupt);
  if (has(Action::ecn)) parcel.envelope.traffic_class |= kCongestionMet;
  const bool waits = has(Action::reorder) && !overtakable_.contains(&outlet);
  const Instant due = now + delay + (waits ? kWaitToBeOvertaken : 0ns);

  if (due == now) {
    emit(now, parcel, outlet);
    if (has(Action::duplicate)) emit_when_there_is_room(now, {std::move(parcel), &outlet});
    if (const auto waiting = overtakable_.extract(&outlet))
      emit_when_there_is_room(now, std::move(held_.extract(waiting.mapped()).mapped()));
    return;
  }
  if (has(Action::duplicate)) held_.emplace(due, Held{parcel, &outlet});
  const auto held = held_.emplace(due, Held{std::move(parcel), &outlet});
  if (waits && delay == 0ns) overtakable_[&outlet] = held;
}

void Tap::release(Instant now) {
  while (next_deadline() <= now) {
    std::erase_if(overtakable_, [this](const auto& each) { return each.second == held_.begin(); });
    emit_when_there_is_room(now, std::move(held_.extract(held_.begin()).mapped()));
  }
}

void Tap::emit_when_there_is_room(Instant now, Held held) {
  if (held.outlet->has_room()) return emit(now, held.parcel, *held.outlet);
  held_.emplace(now + kWaitForRoom, std::move(held));
}

void Tap::emit(Instant now, const Parcel& parcel, Outlet& outlet) {
  if (recorder_ != nullptr)
    recorder_->record(parcel);  // First, or its answer could be recorded first.
  outlet.deliver(now, parcel);
}

}  // namespace verbena::faults
