#include "base/shared_table.hpp"
#include "transport/story.hpp"

namespace verbena::sim {
namespace {

/// Its routes discard every packet, and it keeps none of them alive.
struct ForgetfulRouter final : Router {
  struct NullRoute final : Route {
    Traits traits() const override { return {}; }
    std::uint64_t send(const wire::OutPacket& /*packet*/) override { return 0; }
    void flush() override {}
  };

  std::shared_ptr<Route> route(const Port& /*port*/, const AddressVector& av,
                               Qpn destination) override {
    return routes.find_or_make({slot_of(destination), av.destination});
  }

  SharedTable<std::pair<Slot, Gid>, NullRoute> routes;
};

/// The endpoints are set up on their host, but send through a scheduler of the test's own.
class RouteLifetime : public testing::Test {
 protected:
  static constexpr Connection kDatagrams{.type = IBV_QPT_UD};

  /// Posts without telling the scheduler of the host.
  void send(Endpoint& end, ibv_send_wr request) {
    if (scheduler_.find(end.qp.number) == nullptr) scheduler_.add(end.qp);
    ASSERT_EQ(end.qp.post_send(request), PostError::none);
    end.qp.sends.ring_doorbell();
    end.qp.sends.fetch();
    scheduler_.schedule(end.qp);
    ASSERT_TRUE(scheduler_.transmit(net_.now(), Scheduler::Acks::send));
  }
  void send(Endpoint& end) { send(end, end.request(IBV_WR_SEND)); }

  void send_datagram(Endpoint& end, std::uint32_t ipv4) {
    ibv_send_wr request = end.request(IBV_WR_SEND);
    AddressHandle way;
    way.av = end.host.port.av_for(Endpoint::path_to(net_.b)).value();
    way.av.destination = Gid::from_ipv4(ipv4);
    request.wr.ud.ah = &way;
    send(end, request);
    end.host.notifier.publish(net_.now());
    ASSERT_EQ(end.statuses(), kOneSuccess);
  }

  std::size_t routes() const { return router_.routes.size(); }

  Pair net_;
  Endpoint neighbour_{net_.a.host, {}};
  Endpoint first_ud_{net_.a.host, kDatagrams};
  Endpoint second_ud_{net_.a.host, kDatagrams};
  ForgetfulRouter router_;
  Scheduler scheduler_{router_};
};

TEST_F(RouteLifetime, ARouteGoesWithItsLastQpThoughPacketsAreInFlight) {
  for (Endpoint* end : {&net_.a, &neighbour_}) end->connect(net_.b), send(*end);
  EXPECT_EQ(routes(), 1);
  scheduler_.remove(net_.a.qp);
  EXPECT_EQ(routes(), 1);
  scheduler_.remove(neighbour_.qp);
  EXPECT_EQ(routes(), 0);

  scheduler_.handle_timeouts(net_.now() + 1h);
  EXPECT_EQ(scheduler_.next_deadline(), kNever);
}

TEST_F(RouteLifetime, AQpThatIsResetAndConnectedElsewhereLetsGoOfItsOldRoute) {
  for (Slot slot = 10; slot < 60; ++slot) {
    net_.a.connect(net_.b, [&](ibv_qp_attr& wanted) { wanted.dest_qp_num = first_qpn_of(slot); });
    send(net_.a);
    ASSERT_EQ(routes(), 1);
    ASSERT_NE(router_.routes.find({slot, net_.a.qp.attributes.path.destination}), nullptr);
    require(net_.a.move_to(IBV_QPS_RESET));
    scheduler_.schedule(net_.a.qp);
  }
}

TEST_F(RouteLifetime, AQpThatMigratesLetsGoOfItsOldRoute) {
  net_.a.connect(net_.b);
  send(net_.a);
  const Gid before = net_.a.qp.attributes.path.destination;
  require(net_.a.modify({.path_mig_state = IBV_MIG_ARMED,
                         .alt_ah_attr = Endpoint::path_to(net_.b, 1),
                         .alt_port_num = Port::kNumber},
                        IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
  require(net_.a.modify({.path_mig_state = IBV_MIG_MIGRATED}, IBV_QP_PATH_MIG_STATE));
  send(net_.a);
  EXPECT_EQ(routes(), 1);
  EXPECT_EQ(router_.routes.find({net_.b.host.slot, before}), nullptr);
}

TEST_F(RouteLifetime, DatagramRoutesAreKeptUpToALimitAndGoWithTheLastUdQp) {
  constexpr std::uint32_t kFirstAddress = 0x0A01'0000;
  for (Endpoint* end : {&first_ud_, &second_ud_}) end->connect(net_.b);
  for (std::uint32_t i = 0; i < 1500; ++i)
    ASSERT_NO_FATAL_FAILURE(send_datagram(i % 2 == 0 ? first_ud_ : second_ud_, kFirstAddress + i));
  EXPECT_EQ(routes(), 1024);
  scheduler_.remove(first_ud_.qp);
  EXPECT_EQ(routes(), 1024);
  scheduler_.remove(second_ud_.qp);
  EXPECT_EQ(routes(), 0);
}

}  // namespace
}  // namespace verbena::sim
