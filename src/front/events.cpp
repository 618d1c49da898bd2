#include "front/events.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

#include <condition_variable>

#include "adapter/device/explain.hpp"
#include "base/time.hpp"

namespace verbena::front {
namespace {

std::condition_variable& acknowledgements() {
  static auto* const signal = new std::condition_variable;
  return *signal;
}

Result<os::Descriptor> make_semaphore() {
  return os::adopt(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), "make an eventfd");
}

}  // namespace

void Unacknowledged::acknowledge(unsigned events) {
  const std::scoped_lock lock{EventQueue::mutex()};
  count_ -= std::min<std::uint64_t>(events, count_);
  acknowledgements().notify_all();
}

void Unacknowledged::wait(std::string_view owner, std::string_view acknowledging_verb) {
  std::unique_lock lock{EventQueue::mutex()};
  const auto are_none = [this] { return count_ == 0; };
  if (acknowledgements().wait_for(lock, 1s, are_none)) return;
  explain(text("destroying {} waits for {}; call {}", owner,
               counted(count_, "unacknowledged event"), acknowledging_verb));
  acknowledgements().wait(lock, are_none);
}

std::mutex& EventQueue::mutex() {
  static std::mutex all_queues;
  return all_queues;
}

void EventQueue::after_fork_in_child() {
  std::construct_at(&acknowledgements());
  mutex().unlock();
}

Result<EventQueue> EventQueue::create() {
  return make_semaphore().map([](os::Descriptor fd) { return EventQueue{std::move(fd)}; });
}

void EventQueue::push(const Event& event) {
  {
    const std::scoped_lock lock{mutex()};
    events_.push_back(event);
  }
  const std::uint64_t one = 1;
  syscall(SYS_write, fd(), &one, sizeof one);
}

std::optional<EventQueue::Event> EventQueue::take() {
  while (true) {
    std::uint64_t one = 0;
    if (read(fd(), &one, sizeof one) < 0) return std::nullopt;
    const std::scoped_lock lock{mutex()};
    if (events_.empty()) continue;  // Its object was destroyed meanwhile.
    const Event event = events_.front();
    events_.pop_front();
    if (event.account != nullptr) ++event.account->count_;
    return event;
  }
}

void EventQueue::forget(const void* element) {
  const std::scoped_lock lock{mutex()};
  std::uint64_t one = 0;
  const iovec buffer{&one, sizeof one};
  for (auto dropped =
           std::erase_if(events_, [&](const Event& event) { return event.element == element; });
       dropped > 0; --dropped) {
    preadv2(fd(), &buffer, 1, -1, RWF_NOWAIT);
  }
}

void EventQueue::separate_from_parent() {
  events_.clear();
  if (const auto fresh = make_semaphore()) {
    fcntl(fresh->get(), F_SETFL, fcntl(fd(), F_GETFL));
    dup3(fresh->get(), fd(), O_CLOEXEC);
  }
}

}  // namespace verbena::front
