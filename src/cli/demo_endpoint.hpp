#pragma once

#include <infiniband/verbs.h>

#include <vector>

#include "base/bytes.hpp"
#include "os/descriptor.hpp"

namespace verbena {

/// One end of an RC connection, as an ordinary verbs program makes it.
class DemoEndpoint {
 public:
  /// `socket` is a stream socket to the process at the other end.
  DemoEndpoint(os::Descriptor socket, std::size_t buffer_size)
      : socket_{std::move(socket)}, buffer_(buffer_size) {}

  Result<> connect();
  const char* device_name() const { return context_->device->name; }
  MutableBytes buffer() { return buffer_; }

  /// A remote operation is at the same offset in the peer's buffer.
  Result<> post_send(ibv_wr_opcode opcode, std::size_t offset, std::uint32_t size,
                     bool is_signaled);
  Result<> post_receive(std::size_t offset, std::uint32_t size);
  Result<> await_completion();
  std::uint64_t sends_completed() const { return sends_completed_; }
  std::uint64_t receives_completed() const { return receives_completed_; }
  /// Waits until the peer has called it too.
  Result<> barrier();

 private:
  struct Address {
    ibv_gid gid;
    std::uint64_t buffer;
    std::uint32_t rkey;
    std::uint32_t qpn;
    std::uint32_t lid;
  };

  Result<> create_queues();
  Result<> exchange(const void* ours, void* theirs, std::size_t size);
  ibv_sge make_sge(std::size_t offset, std::uint32_t size);

  os::Descriptor socket_;
  std::vector<std::uint8_t> buffer_;
  ibv_context* context_ = nullptr;
  ibv_mr* region_ = nullptr;
  ibv_cq* cq_ = nullptr;
  ibv_qp* qp_ = nullptr;
  Address peer_{};
  std::uint64_t sends_completed_ = 0;
  std::uint64_t receives_completed_ = 0;
};

}  // namespace verbena
