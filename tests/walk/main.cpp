// A random walk over every service and verb, on the simulator: walk [COUNT [FIRST_SEED]]

#include <cstdio>
#include <list>

#include "walk/conversation.hpp"

namespace verbena::sim {
namespace {

constexpr unsigned kMostRoundsToWindDown = 2000;
/// So many walks must between them have tried everything.
constexpr std::uint64_t kEnoughWalks = 1000;
/// Eleven opcodes on RC, one fewer on XRC, whose other end has no windows, 7 on UC, 2 on UD and 6
/// on iWARP.
constexpr std::size_t kFeats = 11 + 10 + 7 + 2 + 6;

/// What the walks have come across.
struct Experience {
  Counters counters;
  std::set<std::string> feats;
};

LinkConditions pick_link(Random& random) {
  const auto share = [&] { return one_of(random, {0.0, 0.0, 0.02, 0.1}); };
  LinkConditions link{.loss = share(),
                      .duplication = share(),
                      .reordering = share(),
                      .delay = one_of<Duration>(random, {1us, 50us, 2ms}),
                      .traits = {.is_wire = one_of(random, {false, true}),
                                 .max_gso_bytes = one_of(random, {0U, 0U, 2 * KiB}),
                                 .socket_bytes = one_of(random, {0U, 16 * KiB, 512 * KiB})}};
  link.has_link_acks = !link.traits.is_wire && link.traits.socket_bytes == 0;
  return link;
}

void wander(Network& network, std::list<Conversation>& conversations) {
  Random& random = network.random;
  const double hardship = one_of(random, {0.0, 0.02, 0.1});
  for (unsigned rounds = between(random, 2, 16); rounds > 0; --rounds) {
    for (Conversation& each : conversations) each.step(hardship);
    const bool is_dark = network.chance(hardship / 8);
    network.drops = [is_dark](const Sighting&) { return is_dark; };
    if (is_dark) std::ranges::for_each(conversations, &Conversation::excuse_errors);
    network.run(is_dark ? one_of<Duration>(random, {1ms, 1s})
                        : network.conditions.delay * between(random, 0, 4));
  }
  network.drops = {};
}

void come_to_rest(Network& network, std::list<Conversation>& conversations) {
  for (unsigned round = 0;; ++round) {
    expect(round < kMostRoundsToWindDown, "the run does not end");
    const bool is_busy = std::ranges::count_if(conversations, &Conversation::wind_down) > 0;
    if (network.run(is_busy ? 1ms : 10s) && !is_busy) return;
  }
}

void walk(std::uint64_t seed, Experience& experience) {
  Network network{seed};
  Random& random = network.random;
  network.conditions = pick_link(random);
  Host& here = network.add_host();
  Host& there = network.add_host();
  here.port.congestion = there.port.congestion =
      one_of(random, {Congestion::dcqcn, Congestion::dctcp, Congestion::timely});

  const bool is_iwarp = network.chance(0.15);
  std::list<Conversation> conversations;
  for (unsigned count = between(random, 1, 2); count > 0; --count)
    conversations.emplace_back(network, here, there, is_iwarp);
  wander(network, conversations);
  come_to_rest(network, conversations);

  for (Conversation& each : conversations) {
    each.check_ending();
    for (std::string& feat : each.feats()) experience.feats.insert(std::move(feat));
  }
  (experience.counters += here.counters) += there.counters;
}

void check_breadth(const Experience& experience) {
  using enum Counter;
  expect(experience.feats.size() == kFeats, "{} kinds of request succeeded, and not {}",
         experience.feats.size(), kFeats);
  for (const Counter event :
       {sequence_naks_received, rnr_naks_received, fatal_naks_received, implied_naks, tail_probes,
        timeouts, duplicate_requests, completions_flushed, dropped_bad_request}) {
    expect(experience.counters[event] > 0, "no walk had {}",
           kCounterNames[static_cast<std::size_t>(event)]);
  }
}

}  // namespace
}  // namespace verbena::sim

int main(int argc, char** argv) try {
  using namespace verbena;
  const std::uint64_t count = argc > 1 ? std::stoull(argv[1]) : sim::kEnoughWalks;
  const std::uint64_t first = argc > 2 ? std::stoull(argv[2]) : 1;
  sim::Experience experience;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    try {
      sim::walk(seed, experience);
    } catch (const std::logic_error& error) {
      throw std::logic_error{text("{}; replay it with: walk 1 {}", error.what(), seed)};
    }
  }
  if (count >= sim::kEnoughWalks) sim::check_breadth(experience);
  const Counters& counters = experience.counters;
  std::puts(text("{}: {} requests succeeded, {} failed and {} were flushed", counted(count, "walk"),
                 counters[Counter::sends_completed] + counters[Counter::receives_completed],
                 counters[Counter::completion_errors], counters[Counter::completions_flushed])
                .c_str());
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::puts(error.what());
  return EXIT_FAILURE;
}
