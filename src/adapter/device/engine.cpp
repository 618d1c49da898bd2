#include "adapter/device/engine.hpp"

#include <sched.h>

#include "adapter/device/explain.hpp"
#include "os/address_space.hpp"
#include "os/clock.hpp"
#include "os/process.hpp"

namespace verbena {
namespace {

using Acks = Scheduler::Acks;

/// A program that has polled in vain for this long may be holding up the process it waits for.
constexpr Duration kPatienceBeforeYield = 20us;
constexpr std::uint32_t kPollsBetweenYields = 32;

// Small requests go in bursts, which share a system call or a memory fence, once a queue is deep.
constexpr std::uint64_t kDeepQueue = 8;
constexpr std::uint64_t kSmallRequest = 1 * KiB;
constexpr std::uint32_t kLongestBurst = 32;

constexpr Duration kPatienceAtExit = 100ms;
constexpr Duration kPatienceForLock = 500ms;

class KernelAccess final : public CheckedAccess {
  bool read(const std::uint8_t* from, MutableBytes to) override { return os::try_read(from, to); }
  bool read_again(const std::uint8_t* from, MutableBytes to) override {
    return os::read_if_mapped(from, to);
  }
  bool write(Bytes from, std::uint8_t* to) override { return os::try_write(from, to); }
  bool is_writable(std::uint64_t* word) override { return os::is_writable(word); }
};

CheckedAccess& kernel_access() {
  static auto* const checked = new KernelAccess;  // The progress thread may outlive static objects.
  return *checked;
}

}  // namespace

Engine::Engine(Settings settings, std::vector<Port> ports)
    : settings_{std::move(settings)},
      ports_{std::move(ports)},
      memory_{os::random_number(), kernel_access()},
      injector_{settings_.seed, settings_.faults},
      has_call_rules_{injector_.has(faults::Trigger::call)} {
  if (settings_.strict)
    sanitizer_ = std::make_unique<Sanitizer>(memory_, [this](Counter counter) { count(counter); });
}

void Engine::count(Counter counter, std::uint64_t amount) {
  if (attachment_) attachment_->counters(ports_[0])[counter] += amount;
}

Engine::Hold::~Hold() {
  if (engine_.notifier_.has_pending()) engine_.publish(os::now());
  if (engine_.attachment() != nullptr) engine_.service_->take_over();
  engine_.lock_.unlock();
}

// Joining and leaving the fabric

Result<> Engine::open_device(const Port& port, EventTarget& events) {
  const std::scoped_lock lifecycle{lifecycle_};
  const auto check_present = [&]() -> Result<> {
    const Hold hold{*this};
    if (port.imposed.is_unplugged)
      return refuse(ENODEV, "{} is unplugged; run verbena fault plug", port.name);
    return {};
  };
  if (auto attached = attach(port).and_then(check_present); !attached) {
    if (open_devices_.empty()) detach();
    return attached;
  }
  const Hold hold{*this};
  open_devices_[&events] = &port;
  return {};
}

void Engine::close_device(EventTarget& events) {
  const std::scoped_lock lifecycle{lifecycle_};
  {
    const Hold hold{*this};
    open_devices_.erase(&events);
  }
  if (open_devices_.empty()) detach();
}

Result<> Engine::ensure_attached(const Port& port) {
  const std::scoped_lock lifecycle{lifecycle_};
  return attach(port);
}

Result<> Engine::attach(const Port& port) {
  {
    const Hold hold{*this};
    if (attachment() != nullptr) return attachment_->open_port(port);
  }
  detach();
  auto created = Attachment::create(settings_, ports_, notifier_, injector_);
  VERBENA_CHECK(created);
  const Hold hold{*this};
  follow_ports(**created);
  follow_rules(**created);
  VERBENA_CHECK((*created)->open_port(port));
  if (auto started = service_.emplace(*this, **created).start(); !started) {
    service_.reset();
    return started;
  }
  attachment_ = std::move(*created);
  return {};
}

void Engine::detach() {
  if (service_) service_->stop();
  const Hold hold{*this};
  flush_capture();
  service_.reset();
  attachment_.reset();
  is_lost_ = false;
}

/// So that whoever waits for this process to end finds all its packets in the file.
void Engine::flush_capture() {
  if (attachment() != nullptr && !settings_.capture.empty()) attachment_->daemon().survey();
}

Result<Attachment*> Engine::live_attachment() {
  if (attachment() == nullptr)
    return refuse(EIO, "the device has failed; close it and open it again");
  return attachment();
}

void Engine::before_fork() {
  lifecycle_.lock();
  lock_.lock();
}

void Engine::after_fork_in_parent() {
  lock_.unlock();
  lifecycle_.unlock();
}

void Engine::after_fork_in_child() {
  service_.reset();
  attachment_.reset();
  is_lost_ = false;
  if (sanitizer_) sanitizer_->after_fork_in_child();
  lock_.forget_waiters();
  after_fork_in_parent();
}

void Engine::before_unmap(const void* start, std::size_t length) {
  // An allocator may unmap for the lock's holder, or while that waits for the allocator.
  if (!lock_.lock_within(kPatienceForLock)) return;
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  memory_.keys.mark_unmapped(address, length);
  if (sanitizer_) sanitizer_->on_unmap(address, length);
  lock_.unlock();
}

void Engine::finish() {
  // exit() may have been called from a signal handler, on a thread that holds the lock.
  if (!lock_.lock_within(kPatienceForLock)) return;
  send_owed_responses();
  if (attachment() != nullptr) linger(attachment_->scheduler().queue_pairs());
  flush_capture();
  lock_.unlock();
}

// Queue pairs

Result<> Engine::add(QueuePair& qp) {
  VERBENA_CHECK(live_attachment());
  VERBENA_CHECK(attachment_->add(qp));
  if (sanitizer_) sanitizer_->on_create(qp);
  return {};
}

void Engine::remove(QueuePair& qp) {
  if (check_live(qp)) {
    prepare_for(IBV_QPS_RESET, qp);
    attachment_->remove(qp);
  }
  if (sanitizer_) sanitizer_->on_destroy(qp);
  qp.discard_work();
}

Result<> Engine::check_live(const QueuePair& qp) {
  if (attachment() != nullptr && attachment_->scheduler().has(qp)) [[likely]]
    return {};
  return refuse(EIO,
                "it belongs to the parent of this forked process, or to a device that has "
                "failed; create a new one");
}

Result<> Engine::modify(QueuePair& qp, const ibv_qp_attr& change, unsigned mask) {
  VERBENA_CHECK(check_live(qp));
  if ((mask & IBV_QP_STATE) != 0) prepare_for(change.qp_state, qp);
  auto next = qp.attributes.changed(change, mask, qp.type, qp.port);
  VERBENA_CHECK(next);
  if ((mask & IBV_QP_AV) != 0) VERBENA_CHECK(check_reachable(qp.port, next->path));
  if ((mask & IBV_QP_ALT_PATH) != 0) VERBENA_CHECK(check_reachable(qp.port, next->alternate_path));
  qp.apply(*next);
  transmit(qp);
  return {};
}

Result<> Engine::handle(const control::StreamEvent& news, os::Descriptor socket) {
  const Hold hold{*this};
  Streams* const streams = attachment() != nullptr ? attachment_->streams() : nullptr;
  QueuePair* const qp =
      streams != nullptr ? attachment_->scheduler().queue_pair(news.qpn) : nullptr;
  if (news.kind == control::StreamEvent::Kind::ended) {
    if (qp != nullptr) streams->finish(*qp);
    return {};
  }
  if (qp != nullptr && qp->state() <= IBV_QPS_RTR) {
    streams->adopt(os::now(), *qp, std::move(socket), news.agreement);
    return {};
  }
  TcpConnection{std::move(socket)}.abort();
  return refuse(EINVAL,
                "the process has no idle QP {:#x} to give the iWARP connection to; create one "
                "before connecting or accepting",
                news.qpn);
}

/// Before a queue pair closes or stops, does what a card would have done long since: sends what has
/// waited for its connection to settle or for company, and takes in what has come.
void Engine::prepare_for(ibv_qp_state next, QueuePair& qp) {
  const bool stops = next == IBV_QPS_ERR || next == IBV_QPS_RESET;
  if (attachment_->streams() != nullptr && (stops || next == IBV_QPS_SQD))
    attachment_->streams()->end_silence(qp);
  if (!stops || !qp.can_receive()) return;
  catch_up();
  if (qp.receiver() != nullptr && qp.receiver()->owes() != Receiver::Owes::nothing)
    send_owed_responses();
  linger(std::array{&qp});
}

// Progress

void Engine::catch_up() {
  if (attachment() != nullptr) step(os::now(), false, Acks::send);
}

void Engine::transmit(QueuePair& qp) {
  if (attachment() == nullptr || !attachment_->scheduler().has(qp)) [[unlikely]]
    return qp.settle();
  ++posts_;
  posts_held_ = 0;
  attachment_->transmit(qp, os::now());
}

void Engine::transmit_soon(QueuePair& qp) {
  // Only a napping progress thread is sure to send a burst that the program strands.
  const bool may_wait = qp.sends.tail() - qp.sends.head() > kDeepQueue &&
                        qp.sends[qp.sends.tail() - 1].length <= kSmallRequest &&
                        qp.state() == IBV_QPS_RTS && qp.sender() != nullptr &&
                        service_->is_napping();
  if (!may_wait || ++posts_held_ == kLongestBurst) return transmit(qp);
  attachment_->scheduler().review(qp);
}

void Engine::arm(CompletionQueue& queue, bool solicited_only) {
  queue.arm(solicited_only);
  if (attachment() != nullptr) service_->end_nap();
}

void Engine::poll() {
  const std::uint32_t count = polls() + 1;
  polls_.store(count, std::memory_order_relaxed);
  // Yields before the step, since the program may act on "empty" as if it were still true.
  if (count % kPollsBetweenYields == 0 && polls_in_vain_.load(std::memory_order_relaxed))
    sched_yield();
  bool is_in_vain = true;
  if (const std::unique_lock lock{lock_, std::try_to_lock}; lock && attachment() != nullptr) {
    const Instant now = os::now();
    // Only a napping progress thread is sure to send an acknowledgement that the program strands.
    const bool is_busy = service_->is_napping();
    is_polling_.store(true, std::memory_order_relaxed);
    if (step(now, is_busy, is_busy ? Acks::may_wait_once : Acks::send).has_worked)
      last_worked_ = now;
    is_polling_.store(false, std::memory_order_relaxed);
    service_->take_over();
    is_in_vain = now - last_worked_ > kPatienceBeforeYield;
  }
  polls_in_vain_.store(is_in_vain, std::memory_order_relaxed);
}

Progress Engine::step(Instant now, bool is_spinning, Acks acks) {
  posts_held_ = 0;
  const Progress progress = attachment_->step(now, is_spinning, acks);
  if (notifier_.has_pending() || notifier_.next_deadline() <= now) publish(now);
  return progress;
}

void Engine::publish(Instant now) {
  for (const std::string& line : notifier_.explanations()) explain(line);
  notifier_.explanations().clear();
  notifier_.publish(now);
}

void Engine::send_owed_responses() {
  const Instant deadline = os::now() + kPatienceAtExit;
  while (attachment() != nullptr && attachment_->scheduler().owes_responses() &&
         os::now() < deadline) {
    if (!attachment_->scheduler().transmit(os::now(), Acks::send)) sched_yield();
  }
}

Instant Engine::next_deadline() const {
  return std::min(attachment_->next_deadline(), notifier_.next_deadline());
}

}  // namespace verbena
