#include "simulator/pipe.hpp"
#include "transport/story.hpp"

namespace verbena::sim {
namespace {

using wire::mpa::Negotiated;
using wire::rdmap::Cause;

struct StreamPair : Pair, Pipe {
  explicit StreamPair(Negotiated negotiated = {.inbound_reads = 4, .outbound_reads = 4},
                      std::uint64_t seed = 1)
      : Pair{{}, {}, seed}, Pipe{a, b, negotiated} {}

  void converse(std::size_t largest_piece = 4096) {
    while (Pipe::carry(1 + random() % largest_piece)) {
    }
    run(1ms);
  }

  /// What an end's last frame, which must be a Terminate message with no CRC or markers, blames.
  static Cause last_words(End& from) {
    wire::mpa::Framing framing{false, false};
    Bytes message;
    for (MutableBytes rest = from.all_written; !rest.empty();) {
      const auto frame = framing.open(rest).value();
      message = frame.message;
      rest = rest.subspan(frame.size);
    }
    EXPECT_EQ(wire::rdmap::Header::parse(message).value().opcode, wire::rdmap::Opcode::terminate);
    return wire::rdmap::Terminate::parse(message.subspan(wire::rdmap::Header::kUntaggedSize)).cause;
  }
};

TEST(Iwarp, EveryOperationArrivesWholeHoweverTheStreamIsCut) {
  for (unsigned seed = 0; seed < 48; ++seed) {
    const bool markers = (seed & 2) != 0;
    StreamPair net{{.has_crc = (seed & 1) != 0,
                    .sends_markers = markers,
                    .receives_markers = markers,
                    .inbound_reads = 1,
                    .outbound_reads = 1},
                   seed};
    std::vector<Range> ranges;
    for (const ibv_wr_opcode opcode :
         {IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND}) {
      const auto size = static_cast<std::uint32_t>(net.chance(0.2) ? 0 : net.random() % 5000);
      ranges.push_back({static_cast<std::uint32_t>(8 * KiB * ranges.size()), size});
      if (opcode == IBV_WR_SEND) {
        ASSERT_TRUE(net.b.post_receive({net.b.sge(ranges.back())}));
      }
      ASSERT_TRUE(net.a.post(opcode, ranges.back()));
    }
    net.converse(seed < 8 ? 1 : 3000);

    EXPECT_EQ(net.a.statuses(), Statuses(5, IBV_WC_SUCCESS)) << seed;
    EXPECT_EQ(net.b.statuses(), Statuses(2, IBV_WC_SUCCESS)) << seed;
    for (const Range range : ranges) EXPECT_TRUE(same_bytes(net, range)) << seed;
  }
}

TEST(Iwarp, TheResponderWaitsToHearBeforeItSpeaks) {
  for (const std::uint8_t ready : {wire::mpa::kNone, wire::mpa::kRtrWrite}) {
    StreamPair net{{.rtr = ready}};
    ASSERT_TRUE(net.b.post(IBV_WR_RDMA_WRITE, {0, 100}));
    net.converse();
    EXPECT_EQ(same_bytes(net, {0, 100}), ready == wire::mpa::kRtrWrite);
    EXPECT_EQ(net.b.qp.counters[Counter::requests_served], 0);
  }
}

TEST(Iwarp, ASendCanInvalidateAWindow) {
  StreamPair net;
  KeyTable& keys = net.b.host.dma.keys;
  const std::uint32_t window = keys.add_window(net.b.qp.domain, IBV_MW_TYPE_2);
  const ibv_sge open{net.b.sge({}).addr, 64, window};
  const Accessor writer{net.b.qp.domain, net.b.qp.number, IBV_ACCESS_REMOTE_WRITE};
  const std::uint32_t region = keys.add_region(
      {net.b.qp.domain, open.addr, open.addr, 64, IBV_ACCESS_MW_BIND | IBV_ACCESS_LOCAL_WRITE});
  ASSERT_TRUE(keys.bind({window, window, region, IBV_ACCESS_REMOTE_WRITE, open.addr, 64}, writer));
  ASSERT_TRUE(net.b.post_receive({}));
  ibv_send_wr request = net.a.request(IBV_WR_SEND_WITH_INV);
  request.invalidate_rkey = window;
  ASSERT_TRUE(net.a.post(request, {}));
  net.converse();

  const ibv_wc received = net.b.poll().at(0);
  EXPECT_EQ(std::pair(received.wc_flags, received.invalidated_rkey),
            std::pair(unsigned{IBV_WC_WITH_INV}, window));
  EXPECT_FALSE(keys.translate(open, writer));
}

TEST(Iwarp, EachOffenceEndsInItsTerminateCompletionAndEvent) {
  struct Case {
    ibv_wr_opcode opcode;
    std::uint32_t remote_offset;
    std::uint32_t key_error;
    Cause cause;
    ibv_wc_status status;
    Events requester_events;
    ibv_event_type responder_event;
  };
  const Events access{IBV_EVENT_QP_ACCESS_ERR};
  for (const Case& each : {
           Case{IBV_WR_RDMA_WRITE, 0, 1, Cause::tagged_invalid_stag, IBV_WC_SUCCESS, access,
                access[0]},
           Case{IBV_WR_RDMA_WRITE, 256 * KiB - 4, 0, Cause::tagged_out_of_bounds, IBV_WC_SUCCESS,
                access, access[0]},
           Case{IBV_WR_RDMA_READ, 0, 1, Cause::invalid_stag, IBV_WC_REM_ACCESS_ERR, {}, access[0]},
           Case{IBV_WR_RDMA_READ,
                256 * KiB - 4,
                0,
                Cause::out_of_bounds,
                IBV_WC_REM_ACCESS_ERR,
                {},
                access[0]},
           Case{IBV_WR_SEND,
                0,
                0,
                Cause::no_buffer,
                IBV_WC_SUCCESS,
                {IBV_EVENT_QP_REQ_ERR},
                IBV_EVENT_QP_REQ_ERR},
       }) {
    StreamPair net;
    const Data before = net.b.buffer;
    ibv_send_wr request = net.a.request(each.opcode, each.remote_offset);
    request.wr.rdma.rkey += each.key_error;
    ASSERT_TRUE(net.a.post(request, {net.a.sge({0, 8})}));
    net.converse();

    EXPECT_EQ(StreamPair::last_words(net.far), each.cause);
    EXPECT_EQ(net.a.statuses(), Statuses{each.status});
    EXPECT_EQ(net.a.events, each.requester_events);
    EXPECT_EQ(net.b.events, Events{each.responder_event});
    EXPECT_EQ(std::pair(net.a.qp.state(), net.b.qp.state()), std::pair(IBV_QPS_ERR, IBV_QPS_ERR));
    EXPECT_EQ(net.b.buffer, before);
  }
}

TEST(Iwarp, AShortBufferFailsItsReceive) {
  StreamPair net;
  ASSERT_TRUE(net.b.post_receive({net.b.sge({0, 7})}));
  ASSERT_TRUE(net.a.post(IBV_WR_SEND, {0, 8}));
  net.converse();
  EXPECT_EQ(net.b.statuses(), Statuses{IBV_WC_LOC_LEN_ERR});
  EXPECT_EQ(StreamPair::last_words(net.far), Cause::too_long);
}

TEST(Iwarp, AFlippedBitIsCaughtBeforeAnyByteIsPlaced) {
  for (std::size_t at = 6; at < 1000; at += 7) {
    StreamPair net{{.has_crc = true, .sends_markers = true, .receives_markers = true}};
    const Data before = net.b.buffer;
    net.tamper = [at](Data& bytes) { bytes.at(at) ^= 4; };
    ASSERT_TRUE(net.a.post(IBV_WR_RDMA_WRITE, {0, 1000}));
    net.converse();
    ASSERT_EQ(net.b.events, Events{IBV_EVENT_QP_FATAL});
    ASSERT_EQ(net.b.buffer, before);
  }
}

TEST(Iwarp, WhatTheProtocolLacksIsRefusedWhenPosted) {
  StreamPair net;
  for (const ibv_wr_opcode opcode :
       {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    EXPECT_FALSE(net.a.post(opcode, {0, 8}));
  }
  EXPECT_FALSE(net.a.post(net.a.request(IBV_WR_RDMA_READ), {net.a.sge({0, 8}), net.a.sge({8, 8})}));
}

}  // namespace
}  // namespace verbena::sim
