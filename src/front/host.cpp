#include "front/host.hpp"

#include "adapter/device/explain.hpp"
#include "fabric/config/ports.hpp"
#include "front/events.hpp"
#include "front/resource.hpp"
#include "front/verb.hpp"

namespace verbena::front {
namespace {

/// Never destroyed: the program's threads and ours may still be running at exit.
std::atomic<Engine*> the_engine;
bool is_forked = false;

void before_fork() {
  engine().before_fork();
  Registry::instance().mutex().lock();
  EventQueue::mutex().lock();
}

void after_fork_in_parent() {
  EventQueue::mutex().unlock();
  Registry::instance().mutex().unlock();
  engine().after_fork_in_parent();
}

void after_fork_in_child() {
  is_forked = true;
  EventQueue::after_fork_in_child();
  Registry::instance().after_fork_in_child();
  engine().after_fork_in_child();
}

[[gnu::destructor]] void at_exit() {
  Engine* const started = the_engine;
  if (started == nullptr) return;
  started->finish();
  Sanitizer* const sanitizer = started->sanitizer();
  if (sanitizer == nullptr) return;
  const Engine::Hold hold{*started};
  if (!is_forked) sanitizer->on_leftovers(registry().list_objects(nullptr), "at exit");
  // Without `verbena run` there is nobody else to fail the run.
  if (sanitizer->errors() > 0 && std::getenv(control::SharedCounters::kVariable) == nullptr)
    std::fflush(nullptr), _exit(EXIT_FAILURE);
}

}  // namespace

Result<> start_engine() {
  static std::mutex starting;
  if (the_engine != nullptr) return {};
  const std::scoped_lock lock{starting};
  if (the_engine != nullptr) return {};
  VERBENA_TRY(settings, Settings::from_variables(Settings::environment()));
  VERBENA_TRY(ports, describe_ports(settings));
  the_engine = new Engine{std::move(settings), std::move(ports)};
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  return {};
}

Engine& engine() { return *the_engine.load(std::memory_order_acquire); }

Engine* engine_if_started() { return the_engine.load(std::memory_order_acquire); }

Result<> check_faults(std::string_view verb) {
  Engine* const started = engine_if_started();
  return started != nullptr ? started->check_call(verb) : Result<>{};
}

int report(std::string_view verb, const Error& refusal) {
  if (refusal.reason.empty()) return errno = refusal.code;
  const char* const code = strerrorname_np(refusal.code);
  explain(text("{} failed with {}: {}", verb, code != nullptr ? code : "an error", refusal.reason));
  return errno = refusal.code;
}

}  // namespace verbena::front
