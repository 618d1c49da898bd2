#include <cstdlib>

#include "simulator/workload.hpp"
#include "transport/story.hpp"

namespace verbena::sim {
namespace {

std::uint64_t number_from(const char* variable, std::uint64_t otherwise) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? std::stoull(value) : otherwise;
}

TEST(RandomWorkload, EveryRequestRunsOnceAndInOrder) {
  const std::uint64_t first = number_from("SEED", 1);
  const std::uint64_t count = number_from("SEEDS", 1000);
  Counters total;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const auto counters = run_random_workload(seed);
    ASSERT_TRUE(counters) << counters.error().reason << "; replay it with SEED=" << seed
                          << " SEEDS=1";
    total += *counters;
  }
  if (count < 1000) return;
  for (const Counter recovery :
       {Counter::sequence_naks_received, Counter::rnr_naks_received, Counter::implied_naks,
        Counter::tail_probes, Counter::timeouts, Counter::duplicate_requests}) {
    EXPECT_GT(total[recovery], 0) << "no run needed "
                                  << kCounterNames[static_cast<std::size_t>(recovery)];
  }
}

}  // namespace
}  // namespace verbena::sim
