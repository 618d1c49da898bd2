#include "fabric/daemon/ucma/port_table.hpp"

#include "os/clock.hpp"
#include "os/process.hpp"

namespace verbena::ucma {
namespace {

constexpr std::uint16_t kFirstUnprivileged = 1024;
constexpr std::uint32_t kFirstEphemeral = 32'768;
constexpr std::uint32_t kEphemeralPorts = 61'000 - kFirstEphemeral;

}  // namespace

Result<> PortTable::check(const CmId& id, bool may_reuse) const {
  const auto found = bound_ids_.find({id.port_space, id.source.port});
  if (found == bound_ids_.end()) return {};
  for (const CmId* other : found->second) {
    if (other == &id ||
        (may_reuse && other->reuses_address && other->state != CmId::State::listening))
      continue;
    if (id.is_af_only() && other->is_af_only() &&
        id.source.address.is_ipv4() != other->source.address.is_ipv4()) {
      continue;
    }
    const bool is_wildcard = id.device.port == nullptr || other->device.port == nullptr;
    if (!is_wildcard && id.source.address != other->source.address) continue;
    return refuse(
        is_wildcard ? EADDRNOTAVAIL : EADDRINUSE,
        "another id is bound to {}; choose another port, or run the job with its own --fabric",
        to_string(other->source));
  }
  return {};
}

Result<> PortTable::claim(CmId& id) {
  std::uint16_t& port = id.source.port;
  if (port != 0 && port < kFirstUnprivileged && geteuid() != 0) {
    return refuse(EACCES, "port {} is for root; choose one from 1024 up", port);
  }
  for (std::uint32_t tried = 0, start = os::random_number() % kEphemeralPorts; port == 0; ++tried) {
    if (tried == kEphemeralPorts)
      return refuse(EADDRNOTAVAIL, "every ephemeral port is taken; destroy some ids");
    const auto candidate =
        static_cast<std::uint16_t>(kFirstEphemeral + (start + tried) % kEphemeralPorts);
    if (bound_ids_.contains({id.port_space, candidate})) continue;
    if (!id.is_iwarp() || os::is_tcp_port_free(candidate)) port = candidate;
  }
  VERBENA_CHECK(check(id, id.reuses_address));
  bound_ids_[{id.port_space, port}].push_back(&id);
  id.bound_at = os::now();
  return {};
}

Result<> PortTable::check_can_listen(const CmId& id) const { return check(id, false); }

void PortTable::release(CmId& id) {
  const auto found = bound_ids_.find({id.port_space, id.source.port});
  if (found == bound_ids_.end()) return;
  std::erase(found->second, &id);
  if (found->second.empty()) bound_ids_.erase(found);
}

std::vector<CmId*> PortTable::listeners(std::uint16_t port_space,
                                        const cm::Endpoint& destination) const {
  std::vector<CmId*> matching;
  const auto found = bound_ids_.find({port_space, destination.port});
  if (found == bound_ids_.end()) return matching;
  std::ranges::copy_if(found->second, std::back_inserter(matching), [&](const CmId* id) {
    if (id->state != CmId::State::listening) return false;
    if (!id->source.is_any()) return id->source.address == destination.address;
    return id->source.address.is_ipv4() == destination.address.is_ipv4() || !id->is_af_only();
  });
  return matching;
}

bool PortTable::expects_listener(Instant now, std::uint16_t port_space, std::uint16_t port) const {
  const auto found = bound_ids_.find({port_space, port});
  return found != bound_ids_.end() && std::ranges::any_of(found->second, [now](const CmId* id) {
           return id->state == CmId::State::bound && now - id->bound_at < kListenerTimeout;
         });
}

}  // namespace verbena::ucma
