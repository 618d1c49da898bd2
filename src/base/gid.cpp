#include "base/gid.hpp"

#include <arpa/inet.h>

namespace verbena {

std::string to_string(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> written{};
  if (gid.is_ipv4()) return inet_ntop(AF_INET, &gid.bytes[12], written.data(), written.size());
  return inet_ntop(AF_INET6, gid.bytes.data(), written.data(), written.size());
}

std::optional<Gid> parse_address(const std::string& written) {
  Gid gid = Gid::from_ipv4(0);
  if (inet_pton(AF_INET, written.c_str(), &gid.bytes[12]) == 1) return gid;
  if (inet_pton(AF_INET6, written.c_str(), gid.bytes.data()) == 1) return gid;
  return std::nullopt;
}

}  // namespace verbena
