#include "base/mutex.hpp"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

namespace verbena {
namespace {

TEST(MutexTest, LetsInOneThreadAtATime) {
  constexpr unsigned kThreads = 4;
  constexpr unsigned kRounds = 2000;
  Mutex mutex;
  unsigned total = 0;
  const auto count = [&] {
    for (unsigned round = 0; round < kRounds; ++round) {
      if (round % 2 == 0 || !mutex.try_lock()) mutex.lock();
      const unsigned before = total;
      // Others now come to a lock that is held, even on one CPU, and some go to sleep.
      if (round % 100 == 0) std::this_thread::yield();
      total = before + 1;
      mutex.unlock();
    }
  };
  std::vector<std::jthread> threads{kThreads};
  for (std::jthread& thread : threads) thread = std::jthread{count};
  threads.clear();
  EXPECT_EQ(total, kThreads * kRounds);
  EXPECT_FALSE(mutex.is_held());
}

TEST(MutexTest, KnowsItsHolderAndRefusesEveryoneWhileItIsHeld) {
  Mutex mutex;
  mutex.lock();
  EXPECT_TRUE(mutex.is_held_here());
  EXPECT_FALSE(mutex.try_lock_for(Duration::max()));
  std::jthread{[&] {
    EXPECT_TRUE(mutex.is_held());
    EXPECT_FALSE(mutex.is_held_here());
    EXPECT_FALSE(mutex.try_lock());
    EXPECT_FALSE(mutex.try_lock_for(100us));
  }}.join();
  mutex.unlock();
  // The thread that gave up no longer counts as waiting.
  ASSERT_TRUE(mutex.try_lock());
  mutex.unlock();
}

}  // namespace
}  // namespace verbena
