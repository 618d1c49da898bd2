#include "fabric/control/errands.hpp"

#include <thread>

#include "os/clock.hpp"

namespace verbena::control {

std::vector<BoardAccess> send_on_errand(Client& daemon, const SlotSet& slots,
                                        Errand Board::*errand) {
  constexpr Duration kPatience = 2s;
  std::vector<BoardAccess> boards;
  for (unsigned slot = kFirstSlot; slot <= kLastSlot; ++slot) {
    if (!slots[slot]) continue;
    if (auto access = daemon.find_board(static_cast<Slot>(slot)))
      boards.emplace_back(std::move(*access)).ask(errand);
  }
  const auto has_gone = [](const BoardAccess& access) { return access.board->is_gone != 0; };
  const auto is_awaited = [&](const BoardAccess& access) {
    return !has_gone(access) && ((*access.board).*errand).is_pending();
  };
  for (const Instant end = os::now() + kPatience;
       os::now() < end && std::ranges::any_of(boards, is_awaited);)
    std::this_thread::sleep_for(1ms);
  std::erase_if(boards, has_gone);
  return boards;
}

}  // namespace verbena::control
