// Whether threads with their own queues run as fast as separate processes. Prints one
// "name value unit" line for each figure. scripts/bench runs it under Verbena.
#include <deque>
#include <future>

#include "verbs/process.hpp"
#include "verbs/stream.hpp"

namespace verbs_test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kRunTime = 500ms;

/// What one thread has to itself: a CQ, and two QPs that are connected to each other.
class alignas(128) Loopback {
 public:
  explicit Loopback(ibv_pd* pd)
      : a_{{.depth = Stream::kWindow, .pd = pd}},
        b_{{.depth = Stream::kWindow, .pd = pd, .cq = a_.cq}} {
    connect_sides(a_, b_);
  }

  /// Returns how many messages it moved.
  std::uint64_t run_until(Clock::time_point end) {
    constexpr int kWindowsPerClockReading = 16;
    Stream sender{a_};
    Stream receiver{b_};
    std::uint64_t messages = 0;
    for (; Clock::now() < end; messages += kWindowsPerClockReading * Stream::kWindow) {
      for (int window = 0; window < kWindowsPerClockReading; ++window) {
        sender.send_window();
        receiver.complete(2 * Stream::kWindow);  // The sends complete into the same CQ.
      }
    }
    return messages;
  }

 private:
  Side a_;
  Side b_;
};

double millions_a_second(std::uint64_t messages, Clock::time_point start) {
  return static_cast<double>(messages) /
         std::chrono::duration<double, std::micro>{Clock::now() - start}.count();
}

double rate_of_threads(int count) {
  const SharedDevice device;
  std::deque<Loopback> loopbacks;
  for (int i = 0; i < count; ++i) loopbacks.emplace_back(device.pd);

  std::vector<std::future<std::uint64_t>> threads;
  threads.reserve(loopbacks.size());
  const auto start = Clock::now();
  for (Loopback& loopback : loopbacks)
    threads.push_back(
        std::async(std::launch::async, &Loopback::run_until, &loopback, start + kRunTime));
  std::uint64_t messages = 0;
  for (auto& thread : threads) messages += thread.get();
  return millions_a_second(messages, start);
}

double rate_of_two_processes() {
  const auto run = [](const Line& line) {
    const SharedDevice device;
    Loopback loopback{device.pd};
    line.meet();
    const auto start = Clock::now();
    const double ours = millions_a_second(loopback.run_until(start + kRunTime), start);
    return ours + line.exchange(ours);
  };
  const Child other{run};
  return run(*other);
}

}  // namespace
}  // namespace verbs_test

int main() try {
  using namespace verbs_test;
  std::printf("two_processes %f M/s\n", rate_of_two_processes());
  std::printf("two_threads %f M/s\n", rate_of_threads(2));
  std::printf("eight_threads %f M/s\n", rate_of_threads(8));
} catch (const std::exception& error) {
  std::fprintf(stderr, "threads: %s\n", error.what());
  return 1;
}
