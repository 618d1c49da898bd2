// A polling thread gives up its CPU now and then. Here it does so for as long as the test likes.

#include <sys/syscall.h>

#include "verbs/process.hpp"

namespace verbs_test {
namespace {

thread_local const std::function<void()>* at_next_yield = nullptr;

void send_when_told(const Line& line) {
  Side side;
  line.connect(side);
  while (line.exchange(true)) {
    need(side.post(IBV_WR_SEND, {}));
    line.meet();
    EXPECT_EQ(side.await().status, IBV_WC_SUCCESS);
  }
}

// Otherwise a program could hear of a disconnection, and not yet of the message before it.
TEST(Yield, APollFindsWhatCameWhileItWasAway) {
  constexpr int kMessages = 40;
  const Child sender{send_when_told};
  Side side;
  sender->connect(side);
  const std::function<void()> have_one_sent = [&] { sender->exchange(true), sender->meet(); };
  int missed = 0;
  for (int message = 0; message < kMessages; ++message) {
    need(side.post_receive({}));
    at_next_yield = &have_one_sent;
    ibv_wc completion{};
    int found = 0;
    for (int polls = 0; at_next_yield != nullptr && polls < 100'000'000; ++polls)
      found = ibv_poll_cq(side.cq, 1, &completion);
    if (found == 0) side.await(), ++missed;
  }
  sender->exchange(false);
  EXPECT_LT(missed, kMessages / 2);  // Verbena's own thread may be in the middle of one.
}

}  // namespace
}  // namespace verbs_test

extern "C" int sched_yield() noexcept {
  if (const auto* const action = std::exchange(verbs_test::at_next_yield, nullptr)) (*action)();
  return static_cast<int>(syscall(SYS_sched_yield));
}
