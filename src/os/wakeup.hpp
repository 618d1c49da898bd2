#pragma once

#include <sys/eventfd.h>

#include <cstdint>

#include "os/descriptor.hpp"

namespace verbena::os {

/// An eventfd: readable from when it is signaled until it is cleared.
class Wakeup {
 public:
  static Result<Wakeup> create() {
    return adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd").map([](Descriptor fd) {
      return Wakeup{std::move(fd)};
    });
  }
  explicit Wakeup(Descriptor fd) : fd_{std::move(fd)} {}

  int fd() const { return fd_.get(); }
  [[gnu::noinline]] void signal() const {
    const std::uint64_t once = 1;
    syscall(SYS_write, fd(), &once, sizeof once);
  }
  void clear() const {
    std::uint64_t signals = 0;
    syscall(SYS_read, fd(), &signals, sizeof signals);
  }

 private:
  Descriptor fd_;
};

}  // namespace verbena::os
