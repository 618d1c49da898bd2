#include "adapter/link/udp_link.hpp"

#include <sys/epoll.h>

#include "protocol/wire/network_header.hpp"

namespace verbena {
namespace {

/// A card answers while its program waits for a CPU. A peer made of software cannot, and from here
/// nobody can tell it from a dead one, so shorter timeouts are raised to this.
constexpr Duration kMinTimeout = 50ms;

constexpr unsigned kRoundsBetweenScans = 16;

}  // namespace

class UdpLink::UdpRoute final : public Route {
 public:
  UdpRoute(UdpLink& link, const LocalAddress& source, const Gid& destination, Slot slot)
      : link_{link}, source_{source}, destination_{destination}, slot_{slot} {}

  Traits traits() const override {
    // The peer's socket is taken to be as large as ours. If it is not, loss shrinks the window.
    return {.is_wire = true, .socket_bytes = link_.socket_bytes_, .min_timeout = kMinTimeout};
  }

  void send(const wire::OutPacket& packet) override {
    if (!path_) [[unlikely]] {
      const auto socket = link_.socket_for(source_, slot_);
      if (!socket) {
        return link_.listener_.on_drop(source_.gid, Counter::dropped_send_error,
                                       socket.error().reason);
      }
      path_ = {*socket,
               {source_.gid, destination_, (*socket)->port},
               {destination_, wire::kRocePort, source_.interface}};
    }
    link_.sender_.add(*path_, packet);
  }

  void flush() override { link_.sender_.flush(); }

 private:
  UdpLink& link_;
  LocalAddress source_;
  Gid destination_;
  Slot slot_;
  std::optional<UdpPath> path_;
};

UdpLink::UdpLink(LinkListener& listener, bool loops_multicast, os::Descriptor epoll)
    : listener_{listener},
      loops_multicast_{loops_multicast},
      epoll_{std::move(epoll)},
      receiver_{listener},
      sender_{listener} {}

bool UdpLink::receives_for(const Gid& destination) const {
  return std::ranges::count(inlets_, destination, &ReceivingSocket::destination) > 0;
}

Result<> UdpLink::add_socket(ReceivingSocket inlet) {
  int buffer_size = 0;
  socklen_t size = sizeof buffer_size;
  getsockopt(inlet.socket.get(), SOL_SOCKET, SO_RCVBUF, &buffer_size, &size);
  socket_bytes_ = static_cast<std::uint64_t>(buffer_size);

  std::list<ReceivingSocket> added;
  ReceivingSocket& placed = added.emplace_back(std::move(inlet));
  epoll_event event{.events = EPOLLIN, .data = {.ptr = &placed}};
  if (epoll_ctl(fd(), EPOLL_CTL_ADD, placed.socket.get(), &event) != 0)
    return os::failed_to("watch a socket");
  inlets_.splice(inlets_.end(), added);
  return {};
}

void UdpLink::remove_sockets(const Gid& destination) {
  busy_inlet_ = nullptr;
  inlets_.remove_if([&](const ReceivingSocket& inlet) {
    if (inlet.destination != destination) return false;
    epoll_ctl(fd(), EPOLL_CTL_DEL, inlet.socket.get(), nullptr);
    return true;
  });
}

Route& UdpLink::route(const LocalAddress& source, const Gid& destination, Slot slot) {
  auto& route = routes_[{source, destination, slot}];
  if (!route) route = std::make_unique<UdpRoute>(*this, source, destination, slot);
  return *route;
}

Result<SendingSocket*> UdpLink::socket_for(const LocalAddress& source, Slot slot) {
  if (const auto found = sockets_.find({source, slot}); found != sockets_.end())
    return &found->second;
  auto socket = open_sending_socket(source);
  VERBENA_CHECK(socket);
  os::set_option(socket->fd, source.gid.is_ipv4() ? SOL_IP : SOL_IPV6,
                 source.gid.is_ipv4() ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP,
                 loops_multicast_ ? 1 : 0);
  return &sockets_.emplace(std::pair{source, slot}, std::move(*socket)).first->second;
}

void UdpLink::send_once(const LocalAddress& source, const wire::OutPacket& packet) {
  UdpRoute route{*this, source, packet.av->destination, slot_of(packet.header.destination)};
  route.send(packet);
  route.flush();
}

void UdpLink::forget(const LocalAddress& address) {
  remove_sockets(address.gid);
  std::erase_if(sockets_, [&](const auto& each) { return each.first.first == address; });
}

void UdpLink::receive(bool thorough) {
  if (!thorough && busy_inlet_ != nullptr && ++rounds_ % kRoundsBetweenScans != 0) {
    receiver_.receive(*busy_inlet_);
    return;
  }
  std::array<epoll_event, 8> events;
  const long count = syscall(SYS_epoll_pwait, fd(), events.data(), events.size(), 0, nullptr, 0);
  for (const epoll_event& event :
       std::span{events}.first(static_cast<std::size_t>(std::max(count, 0L)))) {
    busy_inlet_ = static_cast<const ReceivingSocket*>(event.data.ptr);
    receiver_.receive(*busy_inlet_);
  }
}

}  // namespace verbena
