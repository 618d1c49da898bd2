#include <gtest/gtest.h>

#include <random>

#include "protocol/cm/agent.hpp"
#include "protocol/cm/terms.hpp"
#include "protocol/wire/packet.hpp"
#include "unit/capture.hpp"

namespace verbena::cm {
namespace {

using wire::Mad;
using Kind = Event::Kind;
using Kinds = std::vector<Kind>;

std::vector<Mad> mads_in(const std::string& capture) {
  std::vector<Mad> mads;
  for (const CapturedPacket& each : read_capture(capture)) {
    wire::Packet packet;
    if (!wire::parse(each.transport(), packet)) continue;
    if (const auto mad = Mad::parse(packet.payload)) mads.push_back(*mad);
  }
  return mads;
}

/// Ours, with the IDs that Linux happened to choose.
bool equals_linux(Mad ours, const Mad& theirs) {
  ours.set_transaction(theirs.transaction()).set(wire::kSenderId, theirs.get(wire::kSenderId));
  if (theirs.kind() == Mad::Kind::reply) ours.set(wire::kReceiverId, theirs.get(wire::kReceiverId));
  return std::ranges::equal(ours.bytes(), theirs.bytes());
}

TEST(CmMessages, LinuxsRequestsAreReadAndMadeAgainByteForByte) {
  for (const char* capture :
       {"roce-cm-rping.pcap", "roce-ipv6-cm-rping.pcap", "roce-cm-sidr.pcap"}) {
    const Mad request = mads_in(capture).at(0);
    const Proposal proposal = read_request(request).value();
    EXPECT_TRUE(equals_linux(make_request(proposal), request)) << capture;
    EXPECT_EQ(proposal.destination.port, 7174);
    EXPECT_EQ(proposal.terms.private_data.size(), proposal.transport == Transport::ud ? 180 : 56);
  }
  const Proposal rping = read_request(mads_in("roce-cm-rping.pcap").at(0)).value();
  EXPECT_EQ(to_string(rping.destination), "192.0.2.3:7174");
  EXPECT_EQ(std::tuple(rping.terms.qpn, rping.terms.initiator_depth, rping.mtu, rping.retry_count),
            std::tuple(0x1A, 1, 3, 7));
}

TEST(CmMessages, LinuxsAnswersAreRead) {
  const Terms reply = read_reply(Transport::rc, mads_in("roce-cm-rping.pcap").at(1));
  EXPECT_EQ(
      std::tuple(reply.qpn, reply.receive_psn, reply.rnr_retry_count, reply.private_data.size()),
      std::tuple(0x23, 0x72C417, 7, 196));
  const Terms lookup = read_reply(Transport::ud, mads_in("roce-cm-sidr.pcap").at(1));
  EXPECT_EQ(std::pair(lookup.qpn, lookup.qkey), std::pair(0x24U, 0x0123'4567U));
  EXPECT_EQ(mads_in("roce-cm-reject.pcap").at(1).get(wire::reject::kReason),
            wire::reject::kInvalidServiceId);
}

/// Two connection managers in virtual time, on a link that loses, duplicates and reorders.
class Managers {
 public:
  struct End {
    Agent agent;
    Handle handle{};
    Kinds events;
  };

  explicit Managers(std::uint32_t seed = 1)
      : client{Agent{seed}}, server{Agent{~seed}}, random_{seed} {}

  void connect(Transport transport = Transport::rc) {
    const Way way{{.source = Gid::from_ipv4(1), .destination = Gid::from_ipv4(2)}};
    client.handle = client.agent.connect(now, {way, make_request({.transport = transport})});
  }
  bool accept(Transport transport = Transport::rc) {
    return server.agent.with(
        server.handle, [&](Connection& it) { return it.accept(now, make_reply(transport, {})); });
  }
  bool confirm() {
    return client.agent.with(client.handle, [](Connection& it) { return it.confirm(); });
  }
  bool disconnect(End& end) {
    return end.agent.with(end.handle, [&](Connection& it) { return it.disconnect(now); });
  }

  /// Runs until `end` has had this many events, or for so long.
  void run(Duration limit, const End* end = nullptr, std::size_t events = 0) {
    const Instant stop = now + limit;
    while (true) {
      collect(client, server);
      collect(server, client);
      const Instant next = std::min({client.agent.next_deadline(), server.agent.next_deadline(),
                                     in_flight_.empty() ? kNever : in_flight_.begin()->first});
      if (end != nullptr && end->events.size() >= events) return;
      now = std::min(next, stop);
      if (next > stop) return;
      while (!in_flight_.empty() && in_flight_.begin()->first <= now) {
        const auto [to, message] = in_flight_.extract(in_flight_.begin()).mapped();
        to->agent.handle(now, message);
      }
      for (End* each : {&client, &server}) each->agent.handle_timeouts(now);
    }
  }
  void await(const End& end) { run(1min, &end, end.events.size() + 1); }

  void establish() {
    connect();
    await(server);
    ASSERT_TRUE(accept());
    await(client);
    ASSERT_TRUE(confirm());
    await(server);
  }

  End client;
  End server;
  Instant now;
  double trouble = 0;  ///< The chance of loss, and of duplication.
  std::function<bool(Mad::Kind)> drops = [](Mad::Kind) { return false; };
  std::map<Mad::Kind, int> sent;

 private:
  void collect(End& from, End& to) {
    std::bernoulli_distribution fired{trouble};
    for (const Message& message : std::exchange(from.agent.outbox.messages, {})) {
      ++sent[message.mad.kind()];
      if (drops(message.mad.kind()) || fired(random_)) continue;
      for (int copies = fired(random_) ? 2 : 1; copies > 0; --copies) {
        in_flight_.emplace(
            now + 1ms + (fired(random_) ? 1ms * static_cast<int>(random_() % 200) : 0ms),
            std::pair{&to, message});
      }
    }
    for (const Event& event : std::exchange(from.agent.outbox.events, {})) {
      from.handle = event.handle;
      from.events.push_back(event.kind);
    }
  }

  std::mt19937 random_;
  std::multimap<Instant, std::pair<End*, Message>> in_flight_;
};

TEST(CmProtocol, SurvivesAFifthOfItsMessagesLostAndDuplicated) {
  for (std::uint32_t seed = 1; seed <= 1000; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Managers net{seed};
    net.trouble = 0.2;
    ASSERT_NO_FATAL_FAILURE(net.establish());
    Managers::End& first = seed % 2 == 0 ? net.client : net.server;
    Managers::End& second = seed % 2 == 0 ? net.server : net.client;
    ASSERT_TRUE(net.disconnect(first));
    if (seed % 3 != 0) net.await(second);  // Otherwise the two requests cross.
    ASSERT_TRUE(net.disconnect(second));
    net.run(1min);

    ASSERT_EQ(net.client.events, (Kinds{Kind::reply, Kind::disconnected, Kind::time_wait_over}));
    ASSERT_EQ(net.server.events,
              (Kinds{Kind::request, Kind::established, Kind::disconnected, Kind::time_wait_over}));
    for (Managers::End* end : {&first, &second}) {
      end->agent.release(net.now, end->handle);
      ASSERT_EQ(end->agent.size(), 0);
    }
  }
}

TEST(CmProtocol, SoDoLookupsAndRejections) {
  for (std::uint32_t seed = 1; seed <= 300; ++seed) {
    Managers net{seed};
    net.trouble = 0.2;
    const Transport transport = seed % 2 == 0 ? Transport::ud : Transport::rc;
    const bool is_found = seed % 4 == 0;
    net.connect(transport);
    net.await(net.server);
    if (is_found) net.accept(transport);
    net.server.agent.release(net.now, net.server.handle);
    net.run(1min);
    ASSERT_EQ(net.client.events, Kinds{is_found ? Kind::reply : Kind::rejected}) << "seed " << seed;
    ASSERT_EQ(net.server.events, Kinds{Kind::request}) << "seed " << seed;
    ASSERT_EQ(net.server.agent.size(), 0);
  }
}

TEST(CmProtocol, ReceiptsKeepASlowProgramsPeerWaiting) {
  Managers net;
  net.connect();
  net.run(5min);
  ASSERT_TRUE(net.accept());
  net.run(5min);
  ASSERT_TRUE(net.confirm());
  net.run(1s);
  EXPECT_EQ(net.server.events, (Kinds{Kind::request, Kind::established}));
  EXPECT_GT(net.sent[Mad::Kind::receipt], 0);
}

TEST(CmProtocol, SilenceIsUnansweredAfterSixteenTries) {
  Managers net;
  net.drops = [](Mad::Kind) { return true; };
  net.connect();
  net.await(net.client);
  EXPECT_EQ(net.client.events, Kinds{Kind::unanswered});
  EXPECT_EQ(net.sent[Mad::Kind::request], 16);
}

TEST(CmProtocol, ALostRtuIsMadeUpForByARepeatOrByTheFirstPacket) {
  for (const bool has_packet : {false, true}) {
    Managers net;
    net.drops = [&](Mad::Kind kind) {
      return kind == Mad::Kind::ready && (has_packet || net.sent[kind] == 1);
    };
    net.connect();
    net.await(net.server);
    net.accept();
    net.await(net.client);
    net.confirm();
    if (has_packet) net.server.agent.with(net.server.handle, [](Connection& it) { it.notify(); });
    net.run(1min);
    EXPECT_EQ(net.server.events, (Kinds{Kind::request, Kind::established}));
  }
}

TEST(CmProtocol, AnOwnerThatLeavesIsHeardOfAtEveryStep) {
  Managers early;
  early.connect();
  early.await(early.server);
  early.client.agent.release(early.now, early.client.handle);
  early.await(early.server);
  EXPECT_EQ(early.server.events.back(), Kind::rejected);
  EXPECT_FALSE(early.accept());

  Managers late;
  late.establish();
  late.server.agent.release(late.now, late.server.handle);
  late.await(late.client);
  EXPECT_EQ(late.client.events.back(), Kind::disconnected);
}

TEST(CmProtocol, ADisconnectIsAnsweredEvenIfTheOtherOwnerDoesNothing) {
  Managers net;
  net.establish();
  net.disconnect(net.client);
  net.run(100ms);
  EXPECT_EQ(net.sent[Mad::Kind::disconnect_reply], 0);
  net.run(1s);
  EXPECT_EQ(net.client.events.back(), Kind::disconnected);
}

TEST(CmProtocol, AStrangerWhoKnowsTheIdsCannotEndAConnection) {
  Managers net;
  net.establish();
  Mad forged{Mad::Kind::disconnect_request};
  forged.set(wire::kSenderId, static_cast<std::uint32_t>(net.client.handle))
      .set(wire::kReceiverId, static_cast<std::uint32_t>(net.server.handle));
  net.server.agent.handle(net.now, {{{.source = Gid::from_ipv4(9)}}, forged});
  EXPECT_EQ(net.server.agent.find(net.server.handle)->state(), Connection::State::established);
  net.server.agent.handle(net.now, {{{.source = Gid::from_ipv4(1)}}, forged});
  EXPECT_EQ(net.server.agent.find(net.server.handle)->state(),
            Connection::State::disconnect_received);
}

}  // namespace
}  // namespace verbena::cm
