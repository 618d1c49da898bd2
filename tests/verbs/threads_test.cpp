// Also run under ThreadSanitizer.

#include <atomic>
#include <thread>

#include "verbs/side.hpp"

namespace verbs_test {
namespace {

constexpr int kRounds = 1500;

TEST(Threads, PostPollRegisterAndDestroyAllAtOnce) {
  Pair pair{{.depth = 64, .cq_entries = 1024}};
  Side& a = pair.connect().a;
  std::atomic<int> completed = 0;
  std::vector<std::atomic<int>> times_seen(2 * kRounds);
  const auto is_running = [&] { return completed < 2 * kRounds && !testing::Test::HasFailure(); };

  const auto post = [&](std::uint64_t first_id) {
    for (std::uint64_t id = first_id; id < first_id + kRounds && is_running(); ++id) {
      ibv_send_wr request = a.request(IBV_WR_RDMA_WRITE, 64 * id);
      request.wr_id = id;
      while (a.post(request, {a.sge({64 * id, 64})}) == ENOMEM && is_running())
        std::this_thread::sleep_for(100us);
    }
  };
  const auto poll = [&] {
    for (ibv_wc completion{}; is_running();) {
      if (ibv_poll_cq(a.cq, 1, &completion) == 0) continue;
      EXPECT_EQ(completion.status, IBV_WC_SUCCESS);
      ++times_seen.at(completion.wr_id);
      ++completed;
    }
  };
  const auto churn_objects = [&] {
    for (int round = 0; round < 50 || is_running(); ++round) {
      ibv_qp_init_attr_ex recipe = a.qp_recipe();
      ibv_qp* const qp = need(ibv_create_qp_ex(a.context, &recipe));
      need(ibv_dereg_mr(need(ibv_reg_mr(pair.b.pd, pair.b.buffer.data(), 4096, kAllAccess))));
      need(ibv_resize_cq(a.cq, 1024 << round % 2));
      need(ibv_req_notify_cq(a.cq, 0));
      need(ibv_destroy_qp(qp));
    }
  };
  const auto churn_connections = [&] {
    for (int round = 0; round < 5 || is_running(); ++round) {
      Pair doomed{{.buffer_size = 1 << 16}};
      doomed.connect();
      for (int i = 0; i < 8; ++i) need(doomed.a.post(IBV_WR_RDMA_READ, {0, 1 << 16}));
      need(ibv_dereg_mr(round % 2 == 0 ? doomed.a.mr : doomed.b.mr));
    }
  };
  {
    const std::array<std::jthread, 6> threads{
        std::jthread{post, 0}, std::jthread{post, kRounds}, std::jthread{poll},
        std::jthread{poll},    std::jthread{churn_objects}, std::jthread{churn_connections}};
  }
  EXPECT_TRUE(
      std::ranges::all_of(times_seen, [](const std::atomic<int>& times) { return times == 1; }));
  EXPECT_TRUE(pair.same_bytes({0, 2 * kRounds * 64}));
}

TEST(Threads, OpenAndCloseDevicesAllAtOnce) {
  const auto use_briefly = [] {
    for (int round = 0; round < 20; ++round) {
      Pair pair{{.buffer_size = 4096}};
      ASSERT_EQ(pair.connect().a.run(pair.a.request(IBV_WR_RDMA_READ), {pair.a.sge({0, 4096})}),
                IBV_WC_SUCCESS);
      ASSERT_TRUE(pair.same_bytes({0, 4096}));
    }
  };
  const std::array<std::jthread, 3> threads{std::jthread{use_briefly}, std::jthread{use_briefly},
                                            std::jthread{use_briefly}};
}

TEST(Threads, OneWaitsForEventsWhileAnotherSends) {
  Pair pair;
  Side& b = pair.connect().b;
  const std::jthread receiver{[&] {
    for (int received = 0; received < kRounds; ++received) {
      need(ibv_req_notify_cq(b.cq, 0));
      need(b.post_receive({b.sge({0, 100})}));
      ibv_cq* cq = nullptr;
      void* context = nullptr;
      need(ibv_get_cq_event(b.channel, &cq, &context));
      ibv_ack_cq_events(cq, 1);
      ASSERT_EQ(b.await().status, IBV_WC_SUCCESS);
      ASSERT_TRUE(is_filled(b.bytes({0, 100}), static_cast<std::uint64_t>(received)));
    }
  }};
  for (std::uint64_t sent = 0; sent < kRounds; ++sent) {
    fill(pair.a.bytes({0, 100}), sent);
    ASSERT_EQ(pair.a.run(pair.a.request(IBV_WR_SEND), {pair.a.sge({0, 100})}), IBV_WC_SUCCESS);
  }
}

}  // namespace
}  // namespace verbs_test
