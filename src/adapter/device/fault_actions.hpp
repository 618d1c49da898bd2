#pragma once

#include "adapter/device/device.hpp"

/// What fault rules do to verbs, requests, queue pairs and devices. FaultLayer has their packets.
namespace verbena {

/// With no lock held: fails if a rule says that this call of a verb is to.
Result<> evaluate_call(Device& device, std::string_view verb);

// With the device locked whole.

/// For the send requests from `first` on, which have just been posted.
void evaluate_posts(Device& device, QueuePair& qp, std::uint64_t first);
/// For a rule that has just been given.
void fire_at_once(Device& device, const faults::Rule& rule);
/// Raises IBV_EVENT_DEVICE_FATAL, and stops the port's queue pairs.
void fail_port(Device& device, const Port& port, std::string_view cause);

}  // namespace verbena
