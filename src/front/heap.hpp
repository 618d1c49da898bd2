#pragma once

#include "base/result.hpp"

namespace verbena::front {

/// A card goes on working when its program runs out of memory. So the library's own operator new,
/// which the program does not see, falls back on a reserve: a first packet to a new peer, an event
/// or an explanation has no caller to refuse. New objects would use it up, and so ask this first.
Result<> check_heap();

// For the fork handlers.
void lock_heap_reserve();
void unlock_heap_reserve();

}  // namespace verbena::front
