#pragma once

#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>

#include <functional>

#include "os/process.hpp"

namespace verbena::os {

/// A thread of the library's own, which takes none of the program's signals. Destroying it does not
/// join it, since a forked child has the object but not the thread.
class Thread {
 public:
  Result<> start(const char* name, std::function<void()> body) {
    name_ = name;
    body_ = std::move(body);
    const NoSignals no_signals;
    errno = pthread_create(&thread_, nullptr, run, this);
    if (errno != 0) return failed_to("start a thread");
    is_running_ = true;
    return {};
  }

  void join() {
    if (std::exchange(is_running_, false)) pthread_join(thread_, nullptr);
  }

 private:
  static void* run(void* self) {
    prctl(PR_SET_NAME, static_cast<Thread*>(self)->name_);
    static_cast<Thread*>(self)->body_();
    return nullptr;
  }

  pthread_t thread_{};
  bool is_running_ = false;
  const char* name_ = nullptr;
  std::function<void()> body_;
};

/// How many the calling thread may run on.
inline unsigned usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? static_cast<unsigned>(CPU_COUNT(&cpus))
                                                       : CPU_SETSIZE;
}

}  // namespace verbena::os
