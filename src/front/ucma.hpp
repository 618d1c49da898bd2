#pragma once

#include <sys/types.h>

#include <cstddef>

/// The descriptor that librdmacm gets for /dev/infiniband/rdma_cm. It is one end of a socket pair,
/// so poll, epoll, O_NONBLOCK and close need no wrapper. Commands written to it go to the daemon.
namespace verbena::front::ucma {

inline constexpr const char* kDevicePath = "/dev/infiniband/rdma_cm";

/// As open() does.
int open_channel(int flags);

/// Whether the process has ever opened a channel.
bool is_in_use();

/// These two take no lock and allocate nothing. A descriptor that is not a channel nearly always
/// costs one bit test.
bool is_channel(int fd);
void note_copy(int original, int copy);

/// As write() does. It blocks, and can be cancelled, only while it waits for an event.
ssize_t write_command(int fd, const void* command, std::size_t size);

}  // namespace verbena::front::ucma
