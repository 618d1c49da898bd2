// How costs grow with objects and processes. Prints one "name value unit" line for each figure.
// scripts/bench runs it under Verbena.
#include <sched.h>

#include "verbs/crowd.hpp"
#include "verbs/process.hpp"

namespace verbs_test {
namespace {

double seconds_for(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

void report(const char* name, double value, const char* unit) {
  std::printf("%s %f %s\n", name, value, unit);
}

/// The best of many short runs, which a busy host disturbs least.
double seconds_for_writes(const Side& side) {
  double best = 1e9;
  for (int run = 0; run < 100; ++run) {
    best = std::min(best, seconds_for([&] {
                      for (int i = 0; i < 1000; ++i)
                        need(side.run(side.request(IBV_WR_RDMA_WRITE), {side.sge({64, 8})}));
                    }));
  }
  return best;
}

void opening() {
  const Child keeps_daemon_up{[](const Line& line) {
    const Side side;
    line.meet();
    line.meet();
  }};
  keeps_daemon_up->meet();
  ibv_context* context = nullptr;
  report("open_device", 1e3 * seconds_for([&] { context = open_device(0); }), "ms");
  need(ibv_close_device(context));
  keeps_daemon_up->meet();
}

/// `make` adds `count` idle objects beside an active QP.
void crowding(const std::string& name, std::size_t count, const std::function<void(Side&)>& make) {
  const Child fresh_heap{[&](const Line&) {
    Side active;
    active.connect(active.address());
    Side idle{{.depth = 1}};
    const double alone = seconds_for_writes(active);
    const std::size_t before = resident_bytes();
    report((name + "_set_up").c_str(), seconds_for([&] { make(idle); }), "s");
    report((name + "_memory").c_str(),
           static_cast<double>(resident_bytes() - before) / static_cast<double>(count) / 1024,
           "KiB");
    report((name + "_slowdown").c_str(), seconds_for_writes(active) / alone, "x");
  }};
}

void polling_on_one_cpu() {
  constexpr int kMessages = 5000;
  cpu_set_t one{};
  CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
  need(sched_setaffinity(0, sizeof one, &one));
  const auto converse = [](const Line& line, int parity) {
    Side side;
    line.connect(side);
    need(side.post_receive({}));
    line.meet();
    return seconds_for([&] {
      for (int turn = 0; turn < kMessages; ++turn) {
        if (turn % 2 == parity) {
          need(side.post(IBV_WR_SEND, {}));
          continue;
        }
        while (side.await().opcode != IBV_WC_RECV) {
        }
        need(side.post_receive({}));
      }
    });
  };
  const Child peer{[&](const Line& line) { converse(line, 1); }};
  report("one_cpu_latency", 1e6 * converse(*peer, 0) / kMessages, "us");
}

}  // namespace
}  // namespace verbs_test

int main() try {
  using namespace verbs_test;
  opening();
  crowding("qps", kManyQps, [](Side& side) { make_connected_qps(side, kManyQps); });
  crowding("regions", kManyRegions, [](Side& side) { make_regions(side, kManyRegions); });
  polling_on_one_cpu();
} catch (const std::exception& error) {
  std::fprintf(stderr, "scale: %s\n", error.what());
  return 1;
}
