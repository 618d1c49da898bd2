#include "fabric/daemon/ucma/port_table.hpp"

#include "os/clock.hpp"
#include "os/process.hpp"

namespace verbena::ucma {
namespace {

constexpr std::uint16_t kFirstUnprivileged = 1024;
constexpr std::uint32_t kFirstEphemeral = 32'768;
constexpr std::uint32_t kEphemeralPorts = 61'000 - kFirstEphemeral;

}  // namespace

Result<> PortTable::check(const Identifier& id, bool may_reuse) const {
  const auto found = holders_.find({id.port_space, id.source.port});
  if (found == holders_.end()) return {};
  for (const Identifier* other : found->second) {
    if (other == &id ||
        (may_reuse && other->reuses_address && other->state != Identifier::State::listening))
      continue;
    if (id.takes_only_its_family() && other->takes_only_its_family() &&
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

Result<> PortTable::claim(Identifier& id) {
  std::uint16_t& port = id.source.port;
  if (port != 0 && port < kFirstUnprivileged && geteuid() != 0) {
    return refuse(EACCES, "port {} is for root; choose one from 1024 up", port);
  }
  for (std::uint32_t tried = 0, start = os::random_number() % kEphemeralPorts; port == 0; ++tried) {
    if (tried == kEphemeralPorts)
      return refuse(EADDRNOTAVAIL, "every ephemeral port is taken; destroy some ids");
    const auto candidate =
        static_cast<std::uint16_t>(kFirstEphemeral + (start + tried) % kEphemeralPorts);
    if (holders_.contains({id.port_space, candidate})) continue;
    if (!id.is_iwarp() || os::is_tcp_port_free(candidate)) port = candidate;
  }
  VERBENA_CHECK(check(id, id.reuses_address));
  holders_[{id.port_space, port}].push_back(&id);
  id.bound_at = os::now();
  return {};
}

Result<> PortTable::check_can_listen(const Identifier& id) const { return check(id, false); }

void PortTable::release(Identifier& id) {
  const auto found = holders_.find({id.port_space, id.source.port});
  if (found == holders_.end()) return;
  std::erase(found->second, &id);
  if (found->second.empty()) holders_.erase(found);
}

std::vector<Identifier*> PortTable::listeners(std::uint16_t port_space,
                                              const cm::Endpoint& destination) const {
  std::vector<Identifier*> willing;
  const auto found = holders_.find({port_space, destination.port});
  if (found == holders_.end()) return willing;
  std::ranges::copy_if(found->second, std::back_inserter(willing), [&](const Identifier* id) {
    if (id->state != Identifier::State::listening) return false;
    if (!id->source.is_any()) return id->source.address == destination.address;
    return id->source.address.is_ipv4() == destination.address.is_ipv4() ||
           !id->takes_only_its_family();
  });
  return willing;
}

bool PortTable::expects_listener(Instant now, std::uint16_t port_space, std::uint16_t port) const {
  const auto found = holders_.find({port_space, port});
  return found != holders_.end() && std::ranges::any_of(found->second, [now](const Identifier* id) {
           return id->state == Identifier::State::bound &&
                  now - id->bound_at < kPatienceForListener;
         });
}

}  // namespace verbena::ucma
