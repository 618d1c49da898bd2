#include "adapter/device/progress_thread.hpp"

#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>

#include "adapter/device/engine.hpp"
#include "os/clock.hpp"
#include "os/process.hpp"

namespace verbena {
namespace {

constexpr Duration kNap = 1ms;
constexpr std::uint32_t kPollsInBusyNap = 16;

/// How long to look for a next packet before sleeping, when the program itself makes no calls.
constexpr Duration kSpin = 50us;

constexpr int kLeastRedundancyForNap = 8;
constexpr int kMostRedundancyForNap = 4096;

/// From Linux 6.12 a thread with a short time slice preempts a spinning one as soon as it wakes.
void ask_for_prompt_wake_ups() {
  struct {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t slice_ns, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.slice_ns = Duration{100us}.count();
  if (attributes.policy == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

Result<> ProgressThread::start() {
  const os::NoSignals no_signals;
  errno = pthread_create(
      &thread_, nullptr,
      [](void* self) -> void* {
        static_cast<ProgressThread*>(self)->run();
        return nullptr;
      },
      this);
  if (errno != 0) return os::failed_to("start a thread");
  return {};
}

void ProgressThread::stop() {
  is_stopping_ = true;
  wake();
  pthread_join(thread_, nullptr);
}

void ProgressThread::wake() {
  wakes_at_.store(Instant{}, std::memory_order_relaxed);
  attachment_.local_link().wakeup().signal();
}

void ProgressThread::brief() {
  if (!choose_acks() || engine_.next_deadline() < wakes_at_.load(std::memory_order_relaxed)) wake();
}

/// A program that polls for its completions finds their acknowledgements itself.
bool ProgressThread::choose_acks() {
  return attachment_.local_link().want_acks(engine_.notifier().is_any_queue_armed() ||
                                            attachment_.scheduler().has_stalled_senders());
}

void ProgressThread::run() {
  prctl(PR_SET_NAME, "verbena");
  ask_for_prompt_wake_ups();
  cpu_set_t cpus;
  can_spin_ = sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) > 1;
  redundancy_for_nap_ = kLeastRedundancyForNap;
  while (!is_stopping_) {
    engine_.serve_control_requests(attachment_.reporter().control_page());
    is_napping() ? nap() : attend();
  }
}

void ProgressThread::attend() {
  std::unique_lock lock{engine_.lock_, std::try_to_lock};
  const bool was_contended = !lock;
  if (was_contended) lock.lock();

  const Instant now = os::now();
  const Progress progress = engine_.step(now, now < spins_until_, Scheduler::Acks::send);
  if (should_nap(was_contended, progress)) {
    is_napping_ = true;
    return;
  }
  // A thread of the program that is making calls may need this CPU.
  if (std::exchange(calls_seen_, engine_.calls()) != calls_seen_) {
    spins_until_ = last_call_seen_ = now;
  } else if (progress.has_worked && can_spin_ && now - last_call_seen_ > kNap) {
    spins_until_ = os::now() + kSpin;
  }
  const Instant deadline = engine_.next_deadline();
  if (now < spins_until_ || deadline <= now || !choose_acks() ||
      !attachment_.local_link().prepare_to_sleep())
    return;

  wakes_at_.store(deadline, std::memory_order_relaxed);
  lock.unlock();
  wait(deadline, true);
  wakes_at_.store(Instant{}, std::memory_order_relaxed);
  attachment_.local_link().wake_up();
}

bool ProgressThread::should_nap(bool was_contended, Progress progress) {
  // A nap that kept a one-sided request waiting was a mistake; be slower to take the next.
  if (std::exchange(has_just_napped_, false) && progress.served_one_sided) {
    redundancy_for_nap_ = std::min(4 * redundancy_for_nap_, kMostRedundancyForNap);
  }
  if (std::exchange(polls_seen_, engine_.polls()) == polls_seen_) return false;
  const bool was_needed =
      engine_.notifier().is_any_queue_armed() || (progress.served_one_sided && !was_contended);
  redundancy_ = was_needed ? std::max(redundancy_ - 2, 0) : redundancy_ + 1;
  if (was_needed || redundancy_ < redundancy_for_nap_) return false;
  redundancy_ = 0;
  return true;
}

void ProgressThread::nap() {
  wait(os::now() + kNap, false);
  const std::uint32_t before = std::exchange(polls_seen_, engine_.polls());
  const std::uint32_t polls = polls_seen_ - before;
  // A few polls mean a busy program only if they are long ones, and then one is under way now.
  if (polls >= kPollsInBusyNap || engine_.is_polling_.load(std::memory_order_relaxed) ||
      (polls > 0 && !std::unique_lock{engine_.lock_, std::try_to_lock})) {
    redundancy_for_nap_ = std::max(redundancy_for_nap_ - 1, kLeastRedundancyForNap);
    return;
  }
  is_napping_ = false;
  has_just_napped_ = true;
}

void ProgressThread::wait(Instant deadline, bool for_packets) {
  const os::Wakeup& wakeup = attachment_.local_link().wakeup();
  std::array<pollfd, 3> watched{
      {{.fd = wakeup.fd(), .events = POLLIN},
       {.fd = attachment_.daemon().fd(), .events = POLLRDHUP},
       {.fd = for_packets ? attachment_.wire_fd() : -1, .events = POLLIN}}};
  const timespec left = os::to_timespec(std::max(deadline - os::now(), Duration::zero()));
  ppoll(watched.data(), watched.size(), deadline == kNever ? nullptr : &left, nullptr);
  if (watched[0].revents != 0) wakeup.clear();
  if (watched[1].revents != 0 || (watched[0].revents & POLLNVAL) != 0) {
    is_stopping_ = true;
    engine_.lose_fabric();
  }
}

}  // namespace verbena
