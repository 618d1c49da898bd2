#pragma once

#include "adapter/device/device.hpp"

/// The library's life inside its host process. It is loaded into every shell and launcher too, so
/// nothing happens until a program asks for the list of devices.
namespace verbena::front {

/// Makes the adapter, from the environment, on first use.
Result<> start_adapter();

/// Only after start_adapter(), as anyone who holds a device or an object may assume.
Device& adapter();
Device* adapter_if_started();

}  // namespace verbena::front
