#include "transport/story.hpp"

namespace verbena::sim {
namespace {

/// A connection on a link with link ACKs, whose first message has taken the general path.
struct SteadyPair : Pair {
  explicit SteadyPair(const Connection& connection = {})
      : Pair{connection, {.traits = {}, .has_link_acks = true}} {
    require(connect().a.post(IBV_WR_RDMA_WRITE, {0, 8}));
    EXPECT_TRUE(run(1s));
    EXPECT_EQ(a.statuses(), kOneSuccess);
    EXPECT_EQ(straight_sends + straight_receives, 0);
  }
};

TEST(StraightPath, SteadyMessagesGoStraightAndArriveWholeWithNoAckPackets) {
  SteadyPair net{{.first_psn = 0xFF'FFFC}};
  std::uint32_t count = 0;
  for (const ibv_wr_opcode opcode :
       {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM}) {
    for (const std::uint32_t size : {1U, 101U, 1024U}) {
      const Range range{++count * 2 * KiB, size};
      const Range beyond{range.offset + size, 8};
      if (opcode != IBV_WR_RDMA_WRITE) require(net.b.post_receive({net.b.sge(range)}, count));
      ibv_send_wr request = net.a.request(opcode, range.offset);
      request.imm_data = count;
      require(net.a.post(request, {net.a.sge(range)}));
      ASSERT_TRUE(net.run(1s));

      EXPECT_EQ(net.straight_sends, count);
      EXPECT_EQ(net.straight_receives, count);
      EXPECT_EQ(net.a.statuses(), kOneSuccess);
      EXPECT_TRUE(same_bytes(net, range));
      EXPECT_FALSE(same_bytes(net, beyond));
      const std::vector<ibv_wc> received = net.b.poll();
      ASSERT_EQ(received.size(), opcode == IBV_WR_RDMA_WRITE ? 0 : 1);
      for (const ibv_wc& wc : received) {
        EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
        EXPECT_EQ(wc.opcode,
                  opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
        EXPECT_EQ(wc.wr_id, count);
        EXPECT_EQ(wc.byte_len, size);
        EXPECT_EQ((wc.wc_flags & IBV_WC_WITH_IMM) != 0 ? wc.imm_data : 0,
                  opcode == IBV_WR_SEND ? 0 : count);
      }
    }
  }
  EXPECT_TRUE(net.sent_by(net.b).empty());
}

TEST(StraightPath, ABadLkeyFallsBackAndSendsNothing) {
  SteadyPair net;
  ibv_sge buffer = net.a.sge({0, 8});
  ++buffer.lkey;
  require(net.a.post(net.a.request(IBV_WR_RDMA_WRITE), {buffer}));
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_LOC_PROT_ERR});
  EXPECT_EQ(net.sent_by(net.a).size(), 1);
}

TEST(StraightPath, ABadRkeyFallsBackAndStoresNothing) {
  SteadyPair net;
  const Data before = net.b.buffer;
  ibv_send_wr request = net.a.request(IBV_WR_RDMA_WRITE, 64);
  ++request.wr.rdma.rkey;
  require(net.a.post(request, {net.a.sge({64, 8})}));
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.straight_sends, 1);
  EXPECT_EQ(net.straight_receives, 0);
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_REM_ACCESS_ERR});
  EXPECT_EQ(net.b.events, Events{IBV_EVENT_QP_ACCESS_ERR});
  EXPECT_TRUE(net.b.buffer == before);
}

TEST(StraightPath, AShortReceiveFallsBackAndFailsAtBothEnds) {
  SteadyPair net;
  require(net.b.post_receive({net.b.sge({64, 7})}));
  require(net.a.post(IBV_WR_SEND, {64, 8}));
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.straight_sends, 1);
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_REM_INV_REQ_ERR});
  EXPECT_EQ(net.b.statuses(), Statuses{IBV_WC_LOC_LEN_ERR});
}

TEST(StraightPath, AMissingReceiveFailsASendThatMayNotRetry) {
  SteadyPair net{{.rnr_retry = 0}};
  require(net.a.post(IBV_WR_SEND, {64, 8}));
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.straight_sends, 1);
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_RNR_RETRY_EXC_ERR});
}

TEST(StraightPath, AMissingReceiveHoldsBackWhatFollowsUntilItIsPosted) {
  SteadyPair net;
  require(net.a.post(IBV_WR_SEND, {64, 8}));
  require(net.a.post(IBV_WR_RDMA_WRITE, {128, 8}));
  net.run(5ms);
  EXPECT_EQ(net.straight_sends, 2);
  EXPECT_EQ(net.a.statuses(), Statuses{});
  EXPECT_FALSE(same_bytes(net, {128, 8}));

  require(net.b.post_receive({net.b.sge({64, 8})}));
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), Statuses(2, IBV_WC_SUCCESS));
  EXPECT_EQ(net.b.statuses(), kOneSuccess);
  EXPECT_TRUE(same_bytes(net, {64, 8}) && same_bytes(net, {128, 8}));
}

TEST(StraightPath, ALostPacketIsSentAgainAndTheConnectionGoesStraightOnceMore) {
  SteadyPair net;
  net.drop_once(net.a, 0);
  require(net.a.post(IBV_WR_RDMA_WRITE, {8, 8}));
  require(net.a.post(IBV_WR_RDMA_WRITE, {16, 8}));
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.straight_sends, 2);
  EXPECT_EQ(net.straight_receives, 0);
  EXPECT_EQ(net.a.statuses(), Statuses(2, IBV_WC_SUCCESS));
  EXPECT_TRUE(same_bytes(net, {8, 16}));

  for (const std::uint32_t offset : {24U, 32U}) {
    require(net.a.post(IBV_WR_RDMA_WRITE, {offset, 8}));
    ASSERT_TRUE(net.run(1s));
  }
  EXPECT_GT(net.straight_sends, 2);
  EXPECT_GT(net.straight_receives, 0);
}

}  // namespace
}  // namespace verbena::sim
