// Work goes on whichever CQ a program polls, and if it polls none.

#include <deque>
#include <thread>

#include "verbs/process.hpp"

namespace verbs_test {
namespace {

TEST(Progress, AQpWhoseCqNobodyPollsAdvancesWhileAnotherCqIsPolled) {
  constexpr Range kLong{0, 3'000'000};  // More than one post can transmit.
  Pair pair{{.buffer_size = 3 << 20}};
  Side& polled = pair.connect().a;
  Side& unpolled = pair.b;
  for (std::uint64_t round = 0; round < 8; round += 2) {
    fill(unpolled.bytes(kLong), round);
    need(polled.post_receive({polled.sge(kLong)}));
    need(unpolled.post(IBV_WR_SEND, kLong));
    ASSERT_EQ(polled.await().status, IBV_WC_SUCCESS);
    ASSERT_TRUE(is_filled(polled.bytes(kLong), round));

    fill(unpolled.bytes(kLong), round + 1);
    ASSERT_EQ(polled.run(polled.request(IBV_WR_RDMA_READ), {polled.sge(kLong)}), IBV_WC_SUCCESS);
    ASSERT_TRUE(is_filled(polled.bytes(kLong), round + 1));
  }
}

TEST(Progress, MulticastReachesMembersOnManyCqs) {
  constexpr ibv_gid kGroup{.raw = {0xFF, 0x12, 0x40, 0x1B, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 4}};
  constexpr std::uint16_t kLid = 0xC002;
  constexpr Options kSmall{.type = IBV_QPT_UD, .buffer_size = 4096};
  std::deque<Side> members;
  for (int i = 0; i < 20; ++i) {
    Side& member = members.emplace_back(kSmall);
    member.connect(member.address());
    need(ibv_attach_mcast(member.qp, &kGroup, kLid));
  }
  Side sender{kSmall};
  sender.connect(sender.address());
  ibv_ah_attr path = sender.path_to({.gid = kGroup, .lid = kLid});
  path.is_global = 1;
  ibv_send_wr request = sender.request(IBV_WR_SEND);
  request.wr.ud = {need(ibv_create_ah(sender.pd, &path)), 0xFF'FFFF, kQkey};

  // A second copy of one message would take the place of the next. Each round, a member leaves.
  for (std::uint64_t round = 0; !members.empty(); ++round, members.pop_front()) {
    for (const Side& member : members) need(member.post_receive({member.sge({0, kGrhSize + 500})}));
    fill(sender.bytes({0, 500}), round);
    ASSERT_EQ(sender.run(request, {sender.sge({0, 500})}), IBV_WC_SUCCESS);
    for (Side& member : members) {
      ASSERT_EQ(member.await().status, IBV_WC_SUCCESS);
      ASSERT_TRUE(is_filled(member.bytes({kGrhSize, 500}), round));
    }
    need(ibv_detach_mcast(members.front().qp, &kGroup, kLid));
  }
}

TEST(Progress, ASendCqThatIsNeverPolledOverruns) {
  Pair pair{{.depth = 64, .cq_entries = 3}};
  Side& a = pair.connect().a;
  for (int i = 0; i <= a.cq->cqe; ++i) need(a.post(IBV_WR_RDMA_WRITE, {0, 8}));
  EXPECT_EQ(a.next_event(), IBV_EVENT_CQ_ERR);
  EXPECT_EQ(a.next_event(), IBV_EVENT_QP_FATAL);
  EXPECT_TRUE(pair.same_bytes({0, 8}));
}

TEST(Progress, ASenderThatSleepsIsWokenWhenItsPeerDies) {
  Child peer{[](const Line& line) {
    Side side;
    line.connect(side);
    line.meet();
  }};
  Side side{{.timeout = 12, .retries = 3}};
  peer->connect(side);
  peer.stop();
  need(ibv_req_notify_cq(side.cq, 0));
  need(side.post(IBV_WR_SEND, {0, 8}));
  const std::jthread killer{[&] {
    std::this_thread::sleep_for(50ms);  // Until the sender is asleep.
    peer.end_abruptly();
  }};

  ASSERT_TRUE(becomes_readable(side.channel->fd, 20s));
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  need(ibv_get_cq_event(side.channel, &cq, &context));
  ibv_ack_cq_events(cq, 1);
  ibv_wc completion{};
  ASSERT_EQ(ibv_poll_cq(cq, 1, &completion), 1);
  EXPECT_EQ(completion.status, IBV_WC_RETRY_EXC_ERR);
}

}  // namespace
}  // namespace verbs_test
