#pragma once

#include "fabric/control/client.hpp"

namespace verbena::control {

/// Has the processes in `slots` run a control request, and waits a moment for them. Returns the
/// control pages of those that are still there. One that is stopped runs it when it is resumed.
std::vector<ControlAccess> request_of_all(Client& daemon, const SlotSet& slots,
                                          ControlRequest ControlPage::*request);

}  // namespace verbena::control
