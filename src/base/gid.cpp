#include "base/gid.hpp"

#include <arpa/inet.h>

namespace verbena {

std::string to_string(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> written{};
  if (gid.is_ipv4()) return inet_ntop(AF_INET, &gid.bytes[12], written.data(), written.size());
  return inet_ntop(AF_INET6, gid.bytes.data(), written.data(), written.size());
}

}  // namespace verbena
