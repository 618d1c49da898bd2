#include "transport/story.hpp"

namespace verbena::sim {
namespace {

TEST(RcDelivery, AMessageIsCutAtEveryPathMtu) {
  for (const ibv_mtu mtu : {IBV_MTU_256, IBV_MTU_512, IBV_MTU_1024, IBV_MTU_2048, IBV_MTU_4096}) {
    Pair net{{.mtu = mtu}};
    const Range message{3, 2 * mtu_bytes(mtu) + 1};
    net.connect().a.post(IBV_WR_RDMA_WRITE, message);
    ASSERT_TRUE(net.run(1s));

    const auto sent = net.sent_by(net.a);
    EXPECT_EQ(opcodes(sent), (Numbers{0x06, 0x07, 0x08}));
    EXPECT_EQ(sent[1].size, mtu_bytes(mtu));
    EXPECT_EQ(sent[2].size, 1);
    EXPECT_TRUE(same_bytes(net, message));
    EXPECT_EQ(net.a.statuses(), kOneSuccess);
  }
}

TEST(RcDelivery, ATrainTakesThePsnsOfThePacketsThatItStandsFor) {
  Pair net{{}, {.traits = {.max_gso_bytes = 64 * KiB}}};
  net.connect().a.post(IBV_WR_RDMA_WRITE, {0, 100 * KiB});
  ASSERT_TRUE(net.run(1s));

  EXPECT_EQ(psns(net.sent_by(net.a)), (Numbers{0x100, 0x100 + 64}));
  EXPECT_EQ(net.b.qp.attributes.rq_psn, 0x100 + 100);
  EXPECT_TRUE(same_bytes(net, {0, 100 * KiB}));
}

TEST(RcDelivery, AnEmptyReadOrWriteNeedsNoKey) {
  Pair net;
  net.connect();
  for (const auto opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    ibv_send_wr request = net.a.request(opcode);
    request.wr.rdma = {};
    net.a.post(request, {});
  }
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), Statuses(2, IBV_WC_SUCCESS));
}

TEST(RcDelivery, OneAckCoversABurstAndCarriesTheMsnAndCredits) {
  Pair net;
  net.connect();
  for (int i = 0; i < 10; ++i) net.b.post_receive({net.b.sge({0, 8})});
  for (int i = 0; i < 5; ++i) net.a.post(IBV_WR_SEND, {0, 8});
  ASSERT_TRUE(net.run(1s));

  const auto acks = net.sent_by(net.b);
  ASSERT_EQ(psns(acks), Numbers{0x104});
  EXPECT_EQ(acks[0].header.msn, 5);
  EXPECT_EQ(acks[0].header.syndrome.credits(), 4);  // Five, rounded down to what can be said.
  EXPECT_EQ(net.a.statuses(), Statuses(5, IBV_WC_SUCCESS));
}

TEST(RcDelivery, ALongMessageAsksForAcksAlongTheWay) {
  Pair net{{.mtu = IBV_MTU_4096}};
  net.connect().a.post(IBV_WR_RDMA_WRITE, {0, 128 * KiB});
  ASSERT_TRUE(net.run(1s));

  const auto sent = net.sent_by(net.a);
  const auto asking = std::ranges::count_if(
      sent, [](const Sighting& packet) { return packet.header.ack_requested; });
  EXPECT_TRUE(sent.back().header.ack_requested);
  EXPECT_GT(asking, 1);
  EXPECT_LT(asking, 8);
}

TEST(RcDelivery, WithoutCreditsOnlyOneSendGoes) {
  Pair net{{.min_rnr_timer = 0}};
  net.connect().a.post(IBV_WR_RDMA_WRITE, {0, 8});  // Its ACK says that nothing is posted.
  ASSERT_TRUE(net.run(1s));
  for (int i = 0; i < 5; ++i) net.a.post(IBV_WR_SEND, {0, 8});
  net.run(100ms);
  EXPECT_EQ(opcodes(net.sent_by(net.a)), (Numbers{0x0A, 0x04}));
}

TEST(RcDelivery, SendsGoOnWhenOnlyReadResponsesHaveAcknowledgedThem) {
  Pair net;
  net.connect().a.post(IBV_WR_RDMA_WRITE, {0, 8});
  ASSERT_TRUE(net.run(1s));
  for (int i = 0; i < 3; ++i) {
    net.b.post_receive({net.b.sge({0, 8})});
    net.a.post(IBV_WR_SEND, {0, 8});
    net.a.post(IBV_WR_RDMA_READ, {0, 8});
    ASSERT_TRUE(net.run(1s));
  }
  EXPECT_EQ(net.b.statuses(), Statuses(3, IBV_WC_SUCCESS));
}

TEST(RcDelivery, NoMoreReadsAreOutstandingThanTheDepth) {
  Pair net{{.read_depth = 2}};
  net.connect();
  for (int i = 0; i < 5; ++i) net.a.post(IBV_WR_RDMA_READ, {0, 8});
  net.run(net.conditions.delay);
  EXPECT_EQ(net.sent_by(net.a).size(), 2);
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), Statuses(5, IBV_WC_SUCCESS));
}

TEST(RcDelivery, AFencedRequestWaitsForEarlierReads) {
  Pair net;
  net.connect().a.post(IBV_WR_RDMA_READ, {0, 4096});
  ibv_send_wr write_back = net.a.request(IBV_WR_RDMA_WRITE, 8192);
  write_back.send_flags |= IBV_SEND_FENCE;
  net.a.post(write_back, {net.a.sge({0, 4096})});
  ASSERT_TRUE(net.run(1s));
  EXPECT_TRUE(std::ranges::equal(net.b.bytes({8192, 4096}), net.b.bytes({0, 4096})));
}

TEST(RcDelivery, QueuePairsShareOneWindowAndTakeTurns) {
  Pair net{{}, {.traits = {.socket_bytes = 128 * KiB}}};
  Endpoint c{net.a.host, {}};
  Endpoint d{net.b.host, {}};
  c.connect(d);
  d.connect(c);
  net.connect().a.post(IBV_WR_RDMA_WRITE, {0, 256 * KiB});
  c.post(IBV_WR_RDMA_WRITE, {0, 8});

  net.run(net.conditions.delay);
  EXPECT_EQ(net.sent_by(net.a).size(), 16);  // Three eighths of the socket, at 3 KiB a packet.
  net.run(4 * net.conditions.delay);
  EXPECT_EQ(c.statuses(), kOneSuccess);
  EXPECT_EQ(net.a.statuses(), Statuses{});
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), kOneSuccess);
}

TEST(RcDelivery, TheMsnWraps) {
  Pair net;
  net.connect();
  wire::Packet empty_write{.header = {.opcode = 0x0A, .pkey = 0xFFFF},
                           .av = &net.a.qp.attributes.path};
  for (std::uint32_t i = 0; i < kMax24Bits + 3; ++i) {
    empty_write.header.psn = Psn{0x100 + i};
    net.b.qp.receiver()->handle_request(empty_write);
  }
  net.b.host.scheduler.schedule(net.b.qp);
  ASSERT_TRUE(net.run(1s));

  std::array<std::uint8_t, wire::kMaxHeaderSize> bytes{};
  wire::encode(net.sent_by(net.b).at(0).header, 0, bytes);
  wire::Header ack;
  ASSERT_TRUE(wire::parse_header(bytes, ack));
  EXPECT_EQ(ack.msn, 2);
  EXPECT_EQ(ack.syndrome.kind(), wire::Syndrome::Kind::ack);
}

}  // namespace
}  // namespace verbena::sim
