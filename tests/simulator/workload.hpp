#pragma once

#include "simulator/network.hpp"

namespace verbena::sim {

/// Runs random RC traffic both ways over a bad link, all drawn from one seed, and checks it against
/// a model that runs each request once and in order. Returns the counters of both hosts together.
Result<Counters> run_random_workload(std::uint64_t seed);

}  // namespace verbena::sim
