#include "transport/story.hpp"

namespace verbena::sim {
namespace {

TEST(Uc, ALostPacketDropsItsMessageAndTheReceiveGoesToTheNext) {
  for (unsigned lost = 0; lost < 3; ++lost) {
    Pair net{{.type = IBV_QPT_UC}};
    net.connect().drop_once(net.a, lost);
    net.b.post_receive({net.b.sge({8 * KiB, 3 * KiB})}, 1);
    net.b.post_receive({net.b.sge({0, 3 * KiB})}, 2);
    net.a.post(IBV_WR_SEND, {0, 3 * KiB});
    net.a.post(IBV_WR_SEND, {8 * KiB, 2 * KiB});
    ASSERT_TRUE(net.run(1s));

    EXPECT_EQ(net.a.statuses(), Statuses(2, IBV_WC_SUCCESS));
    const auto received = net.b.poll();
    ASSERT_EQ(received.size(), 1);
    EXPECT_EQ(received[0].wr_id, 1);
    EXPECT_EQ(received[0].byte_len, 2 * KiB);
    EXPECT_TRUE(same_bytes(net, {8 * KiB, 2 * KiB}));
    EXPECT_TRUE(net.sent_by(net.b).empty());
  }
}

TEST(Uc, AWriteWithAWrongKeyIsDroppedAndTheConnectionLives) {
  Pair net{{.type = IBV_QPT_UC}};
  ibv_send_wr request = net.connect().a.request(IBV_WR_RDMA_WRITE);
  ++request.wr.rdma.rkey;
  net.a.post(request, {net.a.sge({0, 3 * KiB})});
  net.a.post(IBV_WR_RDMA_WRITE, {4 * KiB, 3 * KiB});
  ASSERT_TRUE(net.run(1s));
  EXPECT_FALSE(same_bytes(net, {0, 1 * KiB}));
  EXPECT_TRUE(same_bytes(net, {4 * KiB, 3 * KiB}));
  EXPECT_TRUE(explained_once(net.b, "dropped a message"));
}

TEST(Sqd, FinishesWhatHasStartedAndHoldsTheRest) {
  Pair net;
  net.connect().drop_once(net.a, 0);
  net.a.post(IBV_WR_RDMA_WRITE, {0, 8});
  net.run(1us);
  ASSERT_TRUE(net.a.modify({.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                           IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
  net.a.post(IBV_WR_RDMA_WRITE, {8, 8});
  EXPECT_EQ(net.a.qp.attributes.sq_draining, 1);
  EXPECT_FALSE(net.a.modify({.timeout = 10}, IBV_QP_TIMEOUT));

  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), kOneSuccess);
  EXPECT_EQ(net.a.events, Events{IBV_EVENT_SQ_DRAINED});
  EXPECT_TRUE(net.a.modify({.timeout = 10}, IBV_QP_TIMEOUT));

  ASSERT_TRUE(net.a.modify({.qp_state = IBV_QPS_RTS}, IBV_QP_STATE));
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), kOneSuccess);
  EXPECT_EQ(net.a.events.size(), 1);
}

void load_alternate_path(Endpoint& end, const ibv_ah_attr& path) {
  const ibv_qp_attr change{
      .path_mig_state = IBV_MIG_REARM, .alt_ah_attr = path, .alt_port_num = 1, .alt_timeout = 14};
  ASSERT_TRUE(end.modify(change, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
}

/// Traffic carries the news that each end is ready.
void arm(Pair& net) {
  net.a.post(IBV_WR_RDMA_WRITE, {0, 8});
  ASSERT_TRUE(net.run(1s));
  ASSERT_EQ(net.a.statuses(), kOneSuccess);
  ASSERT_EQ(net.a.qp.attributes.path_mig_state, IBV_MIG_ARMED);
  ASSERT_EQ(net.b.qp.attributes.path_mig_state, IBV_MIG_ARMED);
}

TEST(Migration, ADeadPathMovesBothEndsToTheAlternateOne) {
  Pair net;
  load_alternate_path(net.connect().a, Endpoint::path_to(net.b, 1));
  load_alternate_path(net.b, Endpoint::path_to(net.a, 1));
  arm(net);
  net.drops = [&](const Sighting& packet) {
    return packet.destination == net.b.host.port.gids[0].gid;
  };
  net.a.post(IBV_WR_RDMA_WRITE, {0, 4 * KiB});
  ASSERT_TRUE(net.run(5s));

  EXPECT_EQ(net.a.statuses(), kOneSuccess);
  EXPECT_TRUE(same_bytes(net, {0, 4 * KiB}));
  for (const Endpoint* end : {&net.a, &net.b}) {
    EXPECT_EQ(end->events, Events{IBV_EVENT_PATH_MIG});
    EXPECT_EQ(end->qp.attributes.path_mig_state, IBV_MIG_MIGRATED);
    EXPECT_EQ(end->qp.attributes.ah_attr.grh.sgid_index, 1);
  }
}

TEST(Migration, APeerThatComesAlongAnotherPathIsRefused) {
  Pair net;
  load_alternate_path(net.connect().a, Endpoint::path_to(net.b, 1));
  load_alternate_path(net.b, Endpoint::path_to(net.a, 0));
  arm(net);
  ASSERT_TRUE(net.a.modify({.path_mig_state = IBV_MIG_MIGRATED}, IBV_QP_PATH_MIG_STATE));
  net.a.post(IBV_WR_RDMA_WRITE, {0, 8});
  ASSERT_TRUE(net.run(5s));
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_RETRY_EXC_ERR});
  EXPECT_EQ(net.b.events, Events{IBV_EVENT_PATH_MIG_ERR});
}

}  // namespace
}  // namespace verbena::sim
