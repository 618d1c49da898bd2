#include "transport/story.hpp"

namespace verbena::sim {
namespace {

/// The requester's first request fails, its second is flushed, and the responder stops with an
/// event.
void expect_refusal(Pair& net, ibv_wc_status status, ibv_event_type event, std::string_view words) {
  const auto before = net.b.buffer;
  net.b.post_receive({});
  net.a.post(IBV_WR_RDMA_WRITE, {0, 8});
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), (Statuses{status, IBV_WC_WR_FLUSH_ERR}));
  EXPECT_EQ(net.a.events, Events{});
  EXPECT_EQ(net.b.statuses(), Statuses{IBV_WC_WR_FLUSH_ERR});
  EXPECT_EQ(net.b.events, Events{event});
  EXPECT_EQ(net.b.qp.state(), IBV_QPS_ERR);
  EXPECT_TRUE(net.b.buffer == before);
  EXPECT_TRUE(explained_once(net.b, words));
}

TEST(RcErrors, AWrongRkeyIsAnAccessError) {
  Pair net;
  ibv_send_wr request = net.connect().a.request(IBV_WR_RDMA_READ);
  ++request.wr.rdma.rkey;
  net.a.post(request, {net.a.sge({0, 8})});
  expect_refusal(net, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR, "names no memory");
}

TEST(RcErrors, AWriteThatEndsOneByteOutsideStoresNothing) {
  Pair net;
  net.connect().a.post(net.a.request(IBV_WR_RDMA_WRITE, 252 * KiB + 1), {net.a.sge({0, 4 * KiB})});
  expect_refusal(net, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR, "covers 262144 bytes");
}

TEST(RcErrors, AnAddressThatWouldOverflowIsOutOfBounds) {
  Pair net;
  ibv_send_wr request = net.connect().a.request(IBV_WR_RDMA_WRITE);
  request.wr.rdma.remote_addr = UINT64_MAX - 3;
  net.a.post(request, {net.a.sge({0, 8})});
  expect_refusal(net, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR, "keep within it");
}

TEST(RcErrors, AnOperationThatTheQpDoesNotAllowIsInvalid) {
  Pair net;
  net.a.connect(net.b);
  net.b.connect(net.a,
                [](ibv_qp_attr& wanted) { wanted.qp_access_flags = IBV_ACCESS_REMOTE_WRITE; });
  net.a.post(IBV_WR_RDMA_READ, {0, 8});
  expect_refusal(net, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR, "lacks IBV_ACCESS_REMOTE_READ");
}

TEST(RcErrors, AMisalignedAtomicIsInvalid) {
  Pair net;
  net.connect().a.post(IBV_WR_ATOMIC_FETCH_AND_ADD, {4, 8});
  expect_refusal(net, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR, "not a multiple of 8");
}

TEST(RcErrors, DifferentPathMtusAreInvalidWithAndWithoutTrains) {
  for (const std::uint32_t max_gso_bytes : {0U, 64 * KiB}) {
    Pair net{{}, {.traits = {.max_gso_bytes = max_gso_bytes}}};
    net.a.connect(net.b);
    net.b.connect(net.a, [](ibv_qp_attr& wanted) { wanted.path_mtu = IBV_MTU_4096; });
    net.a.post(IBV_WR_RDMA_WRITE, {0, 4 * KiB});
    expect_refusal(net, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR, "path MTU of 4096");
  }
}

TEST(RcErrors, MoreReadsThanTheRespondersDepthAreInvalidAfterThoseThatFit) {
  Pair net;
  net.a.connect(net.b);
  net.b.connect(net.a, [](ibv_qp_attr& wanted) { wanted.max_dest_rd_atomic = 2; });
  for (int i = 0; i < 3; ++i) net.a.post(IBV_WR_RDMA_READ, {0, 8});
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), (Statuses{IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_REM_INV_REQ_ERR}));
}

TEST(RcErrors, AShortReceiveFailsAtBothEnds) {
  Pair net;
  net.connect().b.post_receive({net.b.sge({0, 100})});
  net.b.post_receive({net.b.sge({0, 200})});
  net.a.post(IBV_WR_SEND, {0, 101});
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_REM_INV_REQ_ERR});
  EXPECT_EQ(net.b.statuses(), (Statuses{IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR}));
  EXPECT_EQ(net.b.events, Events{});
  EXPECT_TRUE(explained_once(net.b, "101 bytes, but the buffer only 100"));
}

TEST(RcErrors, AReceiveWithAWrongLkeyIsARemoteOperationError) {
  Pair net;
  ibv_sge buffer = net.b.sge({0, 8});
  ++buffer.lkey;
  net.connect().b.post_receive({buffer});
  net.a.post(IBV_WR_SEND, {0, 8});
  ASSERT_TRUE(net.run(1s));
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_REM_OP_ERR});
  EXPECT_EQ(net.b.statuses(), Statuses{IBV_WC_LOC_PROT_ERR});
}

TEST(RcErrors, ALocalErrorWaitsItsTurnAndLeavesThePeerAlone) {
  for (const auto opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    Pair net;
    net.connect().a.post(IBV_WR_RDMA_WRITE, {0, 8});
    ibv_send_wr unsignaled = net.a.request(opcode);
    unsignaled.send_flags = 0;
    net.a.post(unsignaled, {net.a.sge({256 * KiB - 4, 8})});
    net.a.post(IBV_WR_RDMA_WRITE, {0, 8});
    ASSERT_TRUE(net.run(1s));
    EXPECT_EQ(net.a.statuses(),
              (Statuses{IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR}));
    EXPECT_EQ(net.b.qp.state(), IBV_QPS_RTS);
  }
}

TEST(RcErrors, ARegionDeregisteredInMidWriteTakesNoMoreBytes) {
  Pair net{{}, {.traits = {.socket_bytes = 64 * KiB}}};
  net.connect().a.post(IBV_WR_RDMA_WRITE, {0, 128 * KiB});
  net.run(3 * net.conditions.delay);
  net.b.host.dma.keys.remove(net.b.key);
  const auto at_deregistration = net.b.buffer;
  ASSERT_TRUE(net.run(1s));
  EXPECT_TRUE(same_bytes(net, {0, 1 * KiB}));
  EXPECT_TRUE(net.b.buffer == at_deregistration);
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_REM_ACCESS_ERR});
}

TEST(RcErrors, AResponseOfTheWrongKindIsABadResponse) {
  Pair net;
  net.connect().drop_once(net.a, 0);
  net.a.post(IBV_WR_RDMA_WRITE, {0, 8});
  net.run(1us);
  net.carry(net.b.host.slot, {.header = {.opcode = 0x12,
                                         .pkey = 0xFFFF,
                                         .destination = net.a.qp.number,
                                         .psn = Psn{0x100}},
                              .av = &net.b.qp.attributes.path});
  net.run(1ms);
  EXPECT_EQ(net.a.statuses(), Statuses{IBV_WC_BAD_RESP_ERR});
}

TEST(RcErrors, PacketsThatAreNotTheQueuePairsOwnAreCountedAndDropped) {
  Pair net;
  net.connect();
  const wire::Header write{
      .opcode = 0x0A, .pkey = 0xFFFF, .destination = net.b.qp.number, .psn = Psn{0x100}};
  const AddressVector& path = net.a.qp.attributes.path;
  AddressVector from_stranger = path;
  from_stranger.source = Gid::from_ipv4(0x0A09'0909);
  wire::Header other_partition = write;
  other_partition.pkey = 0x8001;
  wire::Header other_service = write;
  other_service.opcode = 0x2A;

  net.carry(0, {.header = write, .av = &from_stranger});
  net.carry(0, {.header = other_partition, .av = &path});
  net.carry(0, {.header = other_service, .av = &path});
  ASSERT_TRUE(net.run(1s));
  for (const Counter drop : {Counter::dropped_wrong_address, Counter::dropped_bad_pkey,
                             Counter::dropped_wrong_service}) {
    EXPECT_EQ(net.b.qp.counters[drop], 1);
  }
  EXPECT_TRUE(net.sent_by(net.b).empty());
}

}  // namespace
}  // namespace verbena::sim
