#include "adapter/link/udp_input.hpp"

#include <sys/epoll.h>

namespace verbena {
namespace {

constexpr unsigned kRoundsBetweenScans = 16;

}  // namespace

bool UdpInput::receives_for(const Gid& destination) const {
  return std::ranges::count(sockets_, destination, &ReceivingSocket::destination) > 0;
}

Result<> UdpInput::add_socket(ReceivingSocket socket) {
  std::list<ReceivingSocket> added;
  ReceivingSocket& placed = added.emplace_back(std::move(socket));
  epoll_event event{.events = EPOLLIN, .data = {.ptr = &placed}};
  if (epoll_ctl(fd(), EPOLL_CTL_ADD, placed.socket.get(), &event) != 0)
    return os::failed_to("watch a socket");
  sockets_.splice(sockets_.end(), added);
  return {};
}

void UdpInput::remove_sockets(const Gid& destination) {
  last_busy_ = nullptr;
  sockets_.remove_if([&](const ReceivingSocket& each) {
    if (each.destination != destination) return false;
    epoll_ctl(fd(), EPOLL_CTL_DEL, each.socket.get(), nullptr);
    return true;
  });
}

void UdpInput::receive(const Clock& clock, bool thorough) {
  if (!thorough && last_busy_ != nullptr && ++rounds_ % kRoundsBetweenScans != 0)
    return receiver_.receive(clock, *last_busy_);
  std::array<epoll_event, 8> events;
  const long count = syscall(SYS_epoll_pwait, fd(), events.data(), events.size(), 0, nullptr, 0);
  for (const epoll_event& event :
       std::span{events}.first(static_cast<std::size_t>(std::max(count, 0L)))) {
    last_busy_ = static_cast<const ReceivingSocket*>(event.data.ptr);
    receiver_.receive(clock, *last_busy_);
  }
}

}  // namespace verbena
