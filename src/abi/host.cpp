#include "abi/host.hpp"

#include "abi/events.hpp"
#include "abi/resource.hpp"
#include "abi/verb.hpp"
#include "config/ports.hpp"
#include "engine/explain.hpp"

namespace verbena::abi {
namespace {

/// Never destroyed: the program's threads and ours may still be running at exit.
std::atomic<Engine*> the_engine;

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
  EventQueue::after_fork_in_child();
  Registry::instance().after_fork_in_child();
  engine().after_fork_in_child();
}

[[gnu::destructor]] void at_exit() {
  if (Engine* const started = the_engine) started->finish();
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

int report(std::string_view verb, const Refusal& refusal) {
  if (refusal.reason.empty()) return errno = refusal.code;
  const char* const code = strerrorname_np(refusal.code);
  explain(text("{} failed with {}: {}", verb, code != nullptr ? code : "an error", refusal.reason));
  return errno = refusal.code;
}

}  // namespace verbena::abi
