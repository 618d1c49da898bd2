#include "base/thread.hpp"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

namespace verbena {

void wait_for_change(const std::atomic<std::uint32_t>& word, std::uint32_t value,
                     Duration timeout) {
  const int callers_errno = errno;
  const timespec left = to_timespec(timeout);
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, &left);
  errno = callers_errno;
}

void wake_all(const std::atomic<std::uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

bool can_fence_all_threads() {
  return syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

void fence_all_threads() { syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0); }

}  // namespace verbena
