// No card is ever on a loopback interface, so libraries that look for their devices' addresses
// pass over those. When ours has no other, they are shown it as an ordinary interface.

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>

#include "front/host.hpp"
#include "front/libc/next.hpp"
#include "front/verb.hpp"

namespace verbena::front {
namespace {

/// Whether the code at this address is in a library that is linked with librdmacm.
bool uses_rdma_cm(const void* code) {
  Dl_info caller{};
  if (dladdr(code, &caller) == 0) return false;
  void* const library = NEXT(dlopen)(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const bool is_linked = library != nullptr && dlsym(library, "rdma_create_id") != nullptr;
  if (library != nullptr) dlclose(library);
  dlerror();
  return is_linked;
}

bool has_only_loopback() {
  if (!start_adapter()) return false;
  const std::scoped_lock lock{adapter().mutex()};
  return std::ranges::all_of(adapter().ports(), [](const Port& port) {
    return std::ranges::all_of(port.gids, [](const GidEntry& entry) {
      return entry.gid.is_loopback() || entry.gid.is_zero() || entry.gid.is_link_local();
    });
  });
}

}  // namespace

VERBENA_EXPORT int getifaddrs(ifaddrs** ifap) {
  const int status = NEXT(getifaddrs)(ifap);
  if (status != 0 || !uses_rdma_cm(__builtin_return_address(0)) || !has_only_loopback())
    return status;
  for (ifaddrs* entry = *ifap; entry != nullptr; entry = entry->ifa_next)
    entry->ifa_flags &= ~unsigned{IFF_LOOPBACK};
  return 0;
}

}  // namespace verbena::front
