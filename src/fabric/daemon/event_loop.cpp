#include "fabric/daemon/event_loop.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "os/clock.hpp"

namespace verbena {

EventLoop::Watch::Watch(EventLoop& loop, int fd, std::function<void()> handler,
                        std::uint32_t events)
    : loop_{loop}, fd_{fd} {
  epoll_event event{.events = events, .data = {.fd = fd}};
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_ADD, fd, &event);
  loop_.handlers_[fd] = std::move(handler);
}

EventLoop::Watch::~Watch() {
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.handlers_.erase(fd_);
}

void EventLoop::run_once(Instant deadline) {
  const Duration wait = std::clamp<Duration>(deadline - os::now(), 0s, 1h);
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(wait).count();
  // One event at a time, so that no handler can close a descriptor that a later event names.
  epoll_event event{};
  if (epoll_wait(epoll_.get(), &event, 1, static_cast<int>(milliseconds)) != 1) return;
  const auto handler = handlers_.at(event.data.fd);  // A copy: it may remove itself.
  handler();
}

os::Descriptor EventLoop::open_spare() const {
  return os::Descriptor{fcntl(epoll_.get(), F_DUPFD_CLOEXEC, 0)};
}

os::Descriptor EventLoop::accept(const os::Descriptor& listener) {
  const auto accept_next = [&] {
    return os::Descriptor{accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)};
  };
  os::Descriptor accepted = accept_next();
  if (accepted || errno != EMFILE) return accepted;
  spare_ = {};
  accept_next();
  spare_ = open_spare();
  return {};
}

}  // namespace verbena
