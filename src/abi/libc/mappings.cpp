// The engine hears of memory before it is unmapped, in case it is registered.
#include <sys/mman.h>

#include "abi/host.hpp"
#include "abi/libc/next.hpp"
#include "abi/verb.hpp"

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
VERBENA_EXPORT int munmap(void* start, size_t length) noexcept {
  if (verbena::Engine* const engine = verbena::abi::engine_if_started())
    engine->before_unmap(start, length);
  return NEXT(munmap)(start, length);
}
