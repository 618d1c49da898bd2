// Exchanges messages with a child process, over "rc" or "ud". Once warmed up, it counts the
// allocations and clock readings of the threads that post and poll, and prints the totals.

#include <sys/syscall.h>

#include "verbs/process.hpp"
#include "verbs/stream.hpp"

namespace verbs_test {
namespace {

struct Counts {
  std::uint64_t allocations;
  std::uint64_t clock_readings;
};

thread_local Counts counts;

constexpr std::uint32_t kWarmUpWindows = 200;
constexpr std::uint32_t kWindows = 1000;

/// Otherwise a count of zero might only mean that the library's calls do not come here.
void check_counting(const Side& side) {
  counts = {};
  need(ibv_alloc_pd(side.context));
  ibv_values_ex values{.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
  need(ibv_query_rt_values_ex(side.context, &values));
  if (counts.allocations == 0 || counts.clock_readings == 0)
    throw std::runtime_error{"the library's allocations or clock readings are not being counted"};
}

/// The processes take turns to send a window, so that no message finds its receive missing.
Counts converse(const Line& line, ibv_qp_type type, bool goes_first) {
  Side side{{.type = type, .depth = Stream::kWindow}};
  check_counting(side);
  line.connect(side);
  Stream stream{side};
  line.meet();
  if (!goes_first) stream.complete(Stream::kWindow);
  for (std::uint32_t window = 1; window <= kWarmUpWindows + kWindows; ++window) {
    stream.send_window();
    const bool is_answered = goes_first || window < kWarmUpWindows + kWindows;
    stream.complete(is_answered ? 2 * Stream::kWindow : Stream::kWindow);
    if (window == kWarmUpWindows) counts = {};
  }
  const Counts ours = counts;
  const Counts theirs = line.exchange(ours);
  return {ours.allocations + theirs.allocations, ours.clock_readings + theirs.clock_readings};
}

}  // namespace
}  // namespace verbs_test

// These replace glibc's for the whole process. Its own names for the parameters are reserved.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t count, std::size_t size);
void* __libc_realloc(void* block, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept {
  ++verbs_test::counts.allocations;
  return __libc_malloc(size);
}

void* calloc(std::size_t count, std::size_t size) noexcept {
  ++verbs_test::counts.allocations;
  return __libc_calloc(count, size);
}

void* realloc(void* block, std::size_t size) noexcept {
  ++verbs_test::counts.allocations;
  return __libc_realloc(block, size);
}

void* memalign(std::size_t alignment, std::size_t size) noexcept {
  ++verbs_test::counts.allocations;
  return __libc_memalign(alignment, size);
}

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return memalign(alignment, size);
}

int clock_gettime(clockid_t clock, timespec* time) noexcept {
  ++verbs_test::counts.clock_readings;
  return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) try {
  using namespace verbs_test;
  const ibv_qp_type type = argc > 1 && std::string_view{argv[1]} == "ud" ? IBV_QPT_UD : IBV_QPT_RC;
  const Child peer{[type](const Line& line) { converse(line, type, false); }};
  const Counts total = converse(*peer, type, true);
  std::printf("messages %u\nallocations %lu\nclock_readings %lu\n", 2 * kWindows * Stream::kWindow,
              total.allocations, total.clock_readings);
} catch (const std::exception& error) {
  std::fprintf(stderr, "steady_traffic: %s\n", error.what());
  return 1;
}
