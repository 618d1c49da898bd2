#pragma once

#include "adapter/device/engine.hpp"

/// The library's life inside its host process. It is loaded into every shell and launcher too, so
/// nothing happens until a program asks for the list of devices.
namespace verbena::front {

/// Makes the engine, from the environment, on first use.
Result<> start_engine();

/// Only after start_engine(), as anyone who holds a device or an object may assume.
Engine& engine();

Engine* engine_if_started();

}  // namespace verbena::front
