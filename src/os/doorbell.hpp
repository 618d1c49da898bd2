#pragma once

#include <sys/eventfd.h>

#include <cstdint>

#include "os/descriptor.hpp"

namespace verbena::os {

/// An eventfd: readable from when it is rung until it is silenced.
class Doorbell {
 public:
  static Result<Doorbell> create() {
    return adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd").map([](Descriptor fd) {
      return Doorbell{std::move(fd)};
    });
  }
  explicit Doorbell(Descriptor fd) : fd_{std::move(fd)} {}

  int fd() const { return fd_.get(); }
  void ring() const {
    const std::uint64_t once = 1;
    syscall(SYS_write, fd(), &once, sizeof once);
  }
  void silence() const {
    std::uint64_t rings = 0;
    syscall(SYS_read, fd(), &rings, sizeof rings);
  }

 private:
  Descriptor fd_;
};

}  // namespace verbena::os
