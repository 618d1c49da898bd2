#pragma once

#include "fabric/control/client.hpp"

namespace verbena::control {

/// Has the processes in `slots` run an errand, and waits a moment for them. Returns the boards of
/// those that are still there. One that is stopped runs it when it is resumed.
std::vector<BoardAccess> send_on_errand(Client& daemon, const SlotSet& slots,
                                        Errand Board::*errand);

}  // namespace verbena::control
