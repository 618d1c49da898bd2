#pragma once

#include <sys/socket.h>

#include <vector>

#include "base/bytes.hpp"
#include "os/descriptor.hpp"

/// Message sockets in the abstract namespace, which belongs to the network namespace and leaves
/// no file behind.
namespace verbena::os {

/// Fails with EADDRINUSE if the name is taken, so it also serves as a lock.
Result<Descriptor> listen_at(std::string_view name);
Result<Descriptor> connect_to(std::string_view name);

Result<ucred> peer_credentials(int socket);

Result<> send_message(int socket, Bytes message, std::span<const int> descriptors = {});

struct Received {
  std::size_t size;  ///< As sent, even if more than the buffer took.
  std::vector<Descriptor> descriptors;
};

/// Fails with ECONNRESET once the other end has closed.
Result<Received> receive_message(int socket, MutableBytes buffer);

}  // namespace verbena::os
