#pragma once

#include <functional>
#include <map>

#include "base/time.hpp"
#include "os/descriptor.hpp"

namespace verbena {

/// Calls a handler whenever its descriptor is ready: readable, unless it asks for other events.
class EventLoop {
 public:
  /// Keeps a handler registered. It must go before its descriptor is closed.
  class Watch {
   public:
    Watch(EventLoop& loop, int fd, std::function<void()> handler, std::uint32_t events = EPOLLIN);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    EventLoop& loop_;
    int fd_;
  };

  explicit EventLoop(os::Descriptor epoll) : epoll_{std::move(epoll)} {}

  /// Handles one event, or returns at the deadline.
  void run_once(Instant deadline);
  /// Accepts a connection. If descriptors have run out, it uses the spare one to accept and close
  /// the connection, which would otherwise stay pending and keep the loop spinning.
  os::Descriptor accept(const os::Descriptor& listener);

 private:
  os::Descriptor open_spare() const;

  os::Descriptor epoll_;
  os::Descriptor spare_ = open_spare();
  std::map<int, std::function<void()>> handlers_;
};

/// A descriptor, and the handler that runs when it is readable.
struct Watched {
  Watched(EventLoop& loop, os::Descriptor descriptor, std::function<void()> handler)
      : fd{std::move(descriptor)}, watch{loop, fd.get(), std::move(handler)} {}

  os::Descriptor fd;
  EventLoop::Watch watch;
};

}  // namespace verbena
