#pragma once

#include "adapter/device/fabric_member.hpp"
#include "adapter/device/worker_pool.hpp"
#include "adapter/link/udp_input.hpp"

namespace verbena {

/// Reads a process's RoCEv2 sockets, and hands each packet to the worker that has its QP. The
/// kernel steers packets only as far as the process, so the workers share it. Its lock is taken
/// before theirs.
class alignas(kCacheLinePair) WireReceiver final : LinkListener {
 public:
  explicit WireReceiver(WorkerPool& workers) : workers_{workers} {}

  Mutex& mutex() { return mutex_; }
  bool is_open() const { return fd() >= 0; }
  /// Readable when something has come; -1 if the process is not on the wire.
  int fd() const { return fd_.load(std::memory_order_relaxed); }

  // With no lock held. The first two take in a batch, and step the workers that it was for.

  /// For a polling thread, unless another thread is reading. Returns those workers.
  WorkerSet poll(Pace pace);
  /// `is_spinning`: the next call comes soon.
  Progress catch_up(Duration lock_timeout, bool is_spinning = false);

  Result<> add_socket(ReceivingSocket socket);

  // With its lock.

  Result<> open(FabricMember& member);
  void close();
  /// Null if it is not open.
  UdpInput* input() const { return input_.get(); }

 private:
  void receive(Pace pace, bool is_spinning);
  Receipt on_packet(const Clock& clock, const wire::Packet& packet) override;
  void on_drop(const Gid& address, Counter reason, std::string_view explanation) override;
  /// Finishes with the worker that is locked, and locks `next` unless it is null.
  void switch_to(const Clock& clock, Worker* next);

  WorkerPool& workers_;
  std::atomic<int> fd_ = -1;
  alignas(kCacheLinePair) Mutex mutex_;
  FabricMember* member_ = nullptr;
  std::unique_ptr<UdpInput> input_;

  // Of the batch under way.
  Worker* locked_ = nullptr;
  Pace pace_ = Pace::thorough;
  WorkerSet stepped_ = 0;
  Progress progress_;
};

}  // namespace verbena
