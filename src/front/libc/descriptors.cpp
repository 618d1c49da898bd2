// The libc functions that are wrapped so that an event channel looks like the kernel's device.

#undef _FORTIFY_SOURCE

#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "front/libc/next.hpp"
#include "front/ucma.hpp"
#include "front/verb.hpp"

namespace ucma = verbena::front::ucma;

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl*, readability-inconsistent-*)

VERBENA_EXPORT ssize_t write(int fd, const void* bytes, size_t size) {
  return ucma::is_channel(fd) ? ucma::write_command(fd, bytes, size) : NEXT(write)(fd, bytes, size);
}

/// Looks up the real write() before main, since a signal handler must not do that.
[[gnu::constructor]] static void find_write_early() {
  const int saved_errno = errno;
  [[maybe_unused]] const ssize_t ignored = write(-1, nullptr, 0);
  errno = saved_errno;
}

VERBENA_EXPORT int fstat(int fd, struct stat* out) {
  const int status = NEXT(fstat)(fd, out);
  if (status == 0 && ucma::is_channel(fd)) out->st_mode = S_IFCHR | DEFFILEMODE;
  return status;
}

VERBENA_EXPORT int __fxstat(int /*version*/, int fd, struct stat* out) { return fstat(fd, out); }

ALIAS(fstat64, fstat)
ALIAS(__fxstat64, __fxstat)

namespace {

int track_dup(int original, int copy) {
  ucma::note_copy(original, copy);
  return copy;
}

}  // namespace

VERBENA_EXPORT int dup(int fd) { return track_dup(fd, NEXT(dup)(fd)); }
VERBENA_EXPORT int dup2(int fd, int copy) { return track_dup(fd, NEXT(dup2)(fd, copy)); }
VERBENA_EXPORT int dup3(int fd, int copy, int flags) {
  return track_dup(fd, NEXT(dup3)(fd, copy, flags));
}

/// Where the kernel has RDMA too, its netlink would tell librdmacm of devices that are not ours.
VERBENA_EXPORT int socket(int family, int type, int protocol) {
  if (family != AF_NETLINK || protocol != NETLINK_RDMA) return NEXT(socket)(family, type, protocol);
  errno = EPROTONOSUPPORT;
  return -1;
}

// NOLINTEND(bugprone-reserved-identifier, cert-dcl*, readability-inconsistent-*)
