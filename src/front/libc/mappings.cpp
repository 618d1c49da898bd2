// The adapter hears of memory before it is unmapped, in case it is registered.
#include <sys/mman.h>

#include "front/host.hpp"
#include "front/libc/next.hpp"
#include "front/verb.hpp"

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
VERBENA_EXPORT int munmap(void* start, size_t length) noexcept {
  if (verbena::Device* const device = verbena::front::adapter_if_started())
    device->before_unmap(start, length);
  return NEXT(munmap)(start, length);
}
