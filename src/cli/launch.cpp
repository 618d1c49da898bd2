#include "cli/launch.hpp"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <cstdio>
#include <cstdlib>

#include "capture/file.hpp"
#include "cli/traffic.hpp"
#include "config/installation.hpp"
#include "config/ports.hpp"
#include "os/process.hpp"

namespace verbena {
namespace {

constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;

/// A variable's colon-separated list, with an item added at the end unless it is there already.
std::string with_item(const char* variable, std::string_view item) {
  const char* const value = std::getenv(variable);
  std::string list = value != nullptr ? value : "";
  if (list.find(item) == std::string::npos) append_listed(list, item, ":");
  return list;
}

/// A run inside another adds to the capture that it has inherited.
Result<> start_capture(Settings& settings) {
  const bool is_inherited = std::getenv("LD_PRELOAD") != nullptr &&
                            Settings::environment()["VERBENA_CAPTURE"] == settings.capture;
  settings.capture = std::filesystem::absolute(settings.capture);
  return is_inherited ? Result<>{} : capture::start_file(settings.capture);
}

/// An empty value stands for "unset".
Result<Settings::Variables> environment_for(Settings settings) {
  VERBENA_CHECK(
      describe_ports(settings));  // So that a mistake is reported before the program starts.
  VERBENA_TRY(library, preloadable_library());
  if (!settings.capture.empty()) VERBENA_CHECK(start_capture(settings));

  Settings::Variables variables = settings.to_variables();
  variables["LD_PRELOAD"] = with_item("LD_PRELOAD", library);
  // AddressSanitizer otherwise refuses to start behind a preloaded library.
  variables["ASAN_OPTIONS"] = with_item("ASAN_OPTIONS", "verify_asan_link_order=0");
  return variables;
}

/// Returns only if it fails, with the status that a shell would give.
int become(const std::vector<std::string>& program) {
  std::vector<char*> arguments;
  arguments.reserve(program.size() + 1);
  for (const std::string& argument : program)
    arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  const int status = errno == ENOENT ? kNotFound : kCannotExecute;
  os::print_error_line("verbena: " + os::failed_to(text("run {}", program[0])).value().reason);
  return status;
}

/// Runs the program as a child, passes signals on to it, and returns its wait status.
Result<int> supervise(const std::vector<std::string>& program) {
  sigset_t awaited;
  sigset_t before;
  sigfillset(&awaited);
  for (const int stopping : {SIGTSTP, SIGTTIN, SIGTTOU}) sigdelset(&awaited, stopping);
  sigprocmask(SIG_BLOCK, &awaited, &before);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);

  const pid_t child = fork();
  if (child < 0) return os::failed_to("start a process");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    _exit(become(program));
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t signal{};
    // What a terminal sends has gone to the whole process group already.
    if (sigwaitinfo(&awaited, &signal) > 0 && signal.si_signo != SIGCHLD &&
        signal.si_code != SI_KERNEL) {
      kill(child, signal.si_signo);
    }
  }
  return status;
}

void die_by(int signal) {
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(signal, SIG_DFL);
  sigset_t just_that;
  sigemptyset(&just_that);
  sigaddset(&just_that, signal);
  sigprocmask(SIG_UNBLOCK, &just_that, nullptr);
  raise(signal);
}

Result<int> run_and_judge(const Settings& settings, const std::vector<std::string>& program) {
  int status = 0;
  bool has_passed = true;
  {
    VERBENA_TRY(traffic, TrafficCount::start());
    VERBENA_TRY(ended, supervise(program));
    status = ended;
    if (settings.expect_traffic && !traffic->report()) has_passed = false;
    if (settings.strict && !traffic->report_misuse()) has_passed = false;
  }
  if (WIFSIGNALED(status)) die_by(WTERMSIG(status));
  if (WEXITSTATUS(status) != 0) return WEXITSTATUS(status);
  return has_passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

std::string shell_quoted(std::string_view value) {
  std::string quoted = "'";
  for (const char letter : value)
    quoted += letter == '\'' ? std::string{R"('\'')"} : std::string{letter};
  return quoted + "'";
}

}  // namespace

Result<int> launch(const Settings& settings, const std::vector<std::string>& program) {
  VERBENA_TRY(variables, environment_for(settings));
  // The whole run is judged once. A `verbena run` inside it adds to the count, unjudged.
  variables["VERBENA_EXPECT_TRAFFIC"].clear();
  for (const auto& [name, value] : variables) {
    value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
  }
  return settings.expect_traffic || settings.strict ? run_and_judge(settings, program)
                                                    : become(program);
}

Result<> print_exports(const Settings& settings) {
  VERBENA_TRY(variables, environment_for(settings));
  for (const auto& [name, value] : variables) {
    if (!value.empty()) {
      std::puts(text("export {}={}", name, shell_quoted(value)).c_str());
    } else if (std::getenv(name.c_str()) != nullptr) {
      std::puts(text("unset {}", name).c_str());
    }
  }
  if (settings.expect_traffic && !settings.quiet) {
    os::print_error_line(
        "verbena: --expect-traffic takes effect on programs started with verbena run");
  }
  return {};
}

}  // namespace verbena
