// Keeps the targets working between runs of scripts/fuzz, with any compiler.

#include <gtest/gtest.h>

#include <random>

#include "fuzz/targets.hpp"

namespace verbena::fuzz {
namespace {

class Noise : public testing::TestWithParam<std::pair<std::string_view, Target>> {};

TEST_P(Noise, DoesNoHarm) {
  const auto [name, target] = GetParam();
  if ((target == daemon_requests || target == ucma_commands) && !enter_private_network())
    GTEST_SKIP() << "needs root";
  const auto make_noise = [target = target] {
    std::mt19937 random{1};
    for (int run = 0; run < 50; ++run) {
      // Mostly zeros and small numbers, which the targets turn into valid input.
      std::vector<std::uint8_t> bytes(400);
      for (std::uint8_t& byte : bytes)
        byte = static_cast<std::uint8_t>(random() >> (24 + random() % 8));
      target(Input{bytes});
    }
    _exit(0);
  };
  EXPECT_EXIT(make_noise(), testing::ExitedWithCode(0), "") << name;
}

INSTANTIATE_TEST_SUITE_P(Targets, Noise, testing::ValuesIn(kTargets),
                         [](const auto& each) { return std::string{each.param.first}; });

}  // namespace
}  // namespace verbena::fuzz
