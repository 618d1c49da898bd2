#include "front/events.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

#include "adapter/device/explain.hpp"
#include "base/time.hpp"
#include "os/clock.hpp"

namespace verbena::front {
namespace {

constexpr Duration kWaitBeforeExplaining = 1s;

Result<os::Descriptor> make_semaphore() {
  return os::adopt(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), "make an eventfd");
}

}  // namespace

void Unacknowledged::acknowledge(unsigned events) {
  for (std::uint32_t count = count_;
       !count_.compare_exchange_weak(count, count - std::min(events, count));) {
  }
  if (waiters_ > 0) wake_all(count_);
}

void Unacknowledged::wait(std::string_view owner, std::string_view acknowledging_verb) const {
  if (count_ == 0) return;
  ++waiters_;
  Instant explain_at = os::now() + kWaitBeforeExplaining;
  for (std::uint32_t count = 0; (count = count_) != 0;) {
    if (os::now() >= explain_at) {
      explain(text("destroying {} waits for {}; call {}", owner,
                   counted(count, "unacknowledged event"), acknowledging_verb));
      explain_at = kNever;
    }
    wait_for_change(count_, count, std::max(explain_at - os::now(), Duration::zero()));
  }
  --waiters_;
}

Result<EventQueue> EventQueue::create() {
  return make_semaphore().map([](os::Descriptor fd) { return EventQueue{std::move(fd)}; });
}

void EventQueue::push(const Event& event) {
  {
    const std::scoped_lock lock{mutex_};
    events_.push_back(event);
    size_ = events_.size();
  }
  const std::uint64_t one = 1;
  syscall(SYS_write, fd(), &one, sizeof one);
}

std::optional<EventQueue::Event> EventQueue::take() {
  while (true) {
    std::uint64_t one = 0;
    if (read(fd(), &one, sizeof one) < 0) return std::nullopt;
    const std::scoped_lock lock{mutex_};
    if (events_.empty()) continue;  // Its object was destroyed meanwhile.
    const Event event = events_.front();
    events_.pop_front();
    size_ = events_.size();
    if (event.unacknowledged != nullptr) ++event.unacknowledged->count_;
    return event;
  }
}

void EventQueue::forget(const void* element) {
  const std::scoped_lock lock{mutex_};
  std::uint64_t one = 0;
  const iovec buffer{&one, sizeof one};
  for (auto dropped =
           std::erase_if(events_, [&](const Event& event) { return event.element == element; });
       dropped > 0; --dropped) {
    preadv2(fd(), &buffer, 1, -1, RWF_NOWAIT);
  }
  size_ = events_.size();
}

void EventQueue::separate_from_parent() {
  mutex_.reset_after_fork();
  std::construct_at(&events_);  // Another thread may have been changing it.
  size_ = 0;
  if (const auto fresh = make_semaphore()) {
    fcntl(fresh->get(), F_SETFL, fcntl(fd(), F_GETFL));
    dup3(fresh->get(), fd(), O_CLOEXEC);
  }
}

}  // namespace verbena::front
