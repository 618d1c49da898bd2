#pragma once

#include <thread>

#include "verbs/side.hpp"

namespace verbs_test {

/// Runs `body` in so many threads at once, each with its index. An exception fails the test.
inline void run_threads(std::size_t count, const std::function<void(std::size_t)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (std::size_t index = 0; index < count; ++index)
    threads.emplace_back([&body, index] { EXPECT_NO_THROW(body(index)); });
}

}  // namespace verbs_test
