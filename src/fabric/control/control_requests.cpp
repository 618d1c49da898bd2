#include "fabric/control/control_requests.hpp"

#include <thread>

#include "os/clock.hpp"

namespace verbena::control {

std::vector<ControlAccess> request_of_all(Client& daemon, const SlotSet& slots,
                                          ControlRequest ControlPage::*request) {
  constexpr Duration kTimeout = 2s;
  std::vector<ControlAccess> pages;
  for (unsigned slot = kFirstSlot; slot <= kLastSlot; ++slot) {
    if (!slots[slot]) continue;
    if (auto access = daemon.find_control_page(static_cast<Slot>(slot)))
      pages.emplace_back(std::move(*access)).ask(request);
  }
  const auto has_gone = [](const ControlAccess& access) {
    return access.control_page->is_gone != 0;
  };
  const auto is_awaited = [&](const ControlAccess& access) {
    return !has_gone(access) && ((*access.control_page).*request).is_pending();
  };
  for (const Instant end = os::now() + kTimeout;
       os::now() < end && std::ranges::any_of(pages, is_awaited);)
    std::this_thread::sleep_for(1ms);
  std::erase_if(pages, has_gone);
  return pages;
}

}  // namespace verbena::control
