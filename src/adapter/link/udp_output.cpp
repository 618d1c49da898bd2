#include "adapter/link/udp_output.hpp"

#include "protocol/wire/network_header.hpp"

namespace verbena {
namespace {

/// A card answers while its program waits for a CPU. A peer made of software cannot, and from here
/// nobody can tell it from a dead one, so shorter timeouts are raised to this.
constexpr Duration kMinTimeout = 50ms;

}  // namespace

class UdpOutput::UdpRoute final : public Route {
 public:
  UdpRoute(UdpOutput& output, const LocalAddress& source, const Gid& destination, Slot slot,
           std::uint64_t socket_bytes)
      : output_{output},
        source_{source},
        destination_{destination},
        slot_{slot},
        socket_bytes_{socket_bytes} {}

  const std::shared_ptr<SendingSocket>& socket() const { return socket_; }

  Traits traits() const override {
    return {.is_wire = true, .socket_bytes = socket_bytes_, .min_timeout = kMinTimeout};
  }

  std::uint64_t send(const wire::OutPacket& packet) override {
    if (socket_ || open()) output_.sender_.add(path_, packet);
    return 0;
  }

  void flush() override { output_.sender_.flush(); }

 private:
  bool open() {
    auto socket = output_.socket_for(source_, slot_);
    if (!socket) {
      output_.listener_.on_drop(source_.gid, Counter::dropped_send_error, socket.error().reason);
      return false;
    }
    socket_ = std::move(*socket);
    path_ = {socket_.get(),
             {source_.gid, destination_, socket_->port},
             {destination_, wire::kRocePort, source_.interface}};
    return true;
  }

  UdpOutput& output_;
  LocalAddress source_;
  Gid destination_;
  Slot slot_;
  std::uint64_t socket_bytes_;
  std::shared_ptr<SendingSocket> socket_;
  UdpPath path_{};
};

UdpOutput::UdpOutput(LinkListener& listener, bool loops_multicast)
    : listener_{listener}, loops_multicast_{loops_multicast}, sender_{listener} {}

UdpOutput::~UdpOutput() = default;

std::shared_ptr<Route> UdpOutput::route(const LocalAddress& source, const Gid& destination,
                                        Slot slot, std::uint64_t socket_bytes) {
  return routes_.find_or_make({source, destination, slot}, *this, source, destination, slot,
                              socket_bytes);
}

Result<std::shared_ptr<SendingSocket>> UdpOutput::socket_for(const LocalAddress& source,
                                                             Slot slot) {
  if (auto found = sockets_.find({source, slot})) return found;
  VERBENA_TRY(socket, open_sending_socket(source));
  os::set_option(socket.fd, source.gid.is_ipv4() ? SOL_IP : SOL_IPV6,
                 source.gid.is_ipv4() ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP,
                 loops_multicast_ ? 1 : 0);
  return sockets_.find_or_make({source, slot}, std::move(socket));
}

void UdpOutput::send_once(const LocalAddress& source, const wire::OutPacket& packet) {
  UdpRoute route{*this, source, packet.av->destination, slot_of(packet.header.destination), 0};
  route.send(packet);
  route.flush();
  kept_sockets_[source] = route.socket();
}

}  // namespace verbena
