// What threads share, and thread domains. Also run under ThreadSanitizer.

#include <array>
#include <atomic>
#include <deque>

#include "verbs/threads.hpp"

namespace verbs_test {
namespace {

constexpr std::size_t kSenders = 4;
constexpr std::uint32_t kMessagesEach = 200;

/// A place in a buffer for each message.
constexpr Range place_of(std::uint64_t message) { return {100 * message, 100}; }

void send_filled(Side& side, std::uint64_t seed) {
  fill(side.bytes(place_of(0)), seed);
  ASSERT_EQ(side.run(side.request(IBV_WR_SEND), {side.sge(place_of(0))}), IBV_WC_SUCCESS);
}

/// One CQ takes the receives of several QPs, whose send CQs were in use before.
class CqWithSeveralFeeders {
 public:
  CqWithSeveralFeeders() {
    for (std::size_t index = 0; index < kSenders; ++index) {
      Side& earlier = earlier_.emplace_back(Options{.pd = consumer.pd});
      earlier.connect(earlier.address());
      need(earlier.run(earlier.request(IBV_WR_RDMA_WRITE), {}));
      Side& receiver = receivers_.emplace_back(
          Options{.depth = kMessagesEach, .pd = consumer.pd, .cq = earlier.cq});
      receiver.make_qp([&](ibv_qp_init_attr_ex& recipe) { recipe.recv_cq = consumer.cq; });
      connect_sides(senders_.emplace_back(Options{.pd = consumer.pd}), receiver);
    }
  }

  /// Sends from a thread for each QP, while one more calls `take_some` until all have come.
  void run(const std::function<void()>& take_some) {
    run_threads(kSenders + 1, [&](std::size_t thread) {
      if (thread < kSenders) return send_all(thread);
      while (!has_all() && !testing::Test::HasFailure()) take_some();
    });
    EXPECT_TRUE(consumer.stays_quiet());
  }

  void check(const ibv_wc& completion) {
    const std::size_t index = completion.wr_id / kMessagesEach;
    const std::uint64_t message = completion.wr_id % kMessagesEach;
    ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
    EXPECT_EQ(message, received_.at(index)++);
    EXPECT_EQ(completion.qp_num, receivers_[index].qp->qp_num);
    EXPECT_TRUE(is_filled(receivers_[index].bytes(place_of(message)), completion.wr_id));
  }

  bool has_all() const { return std::ranges::min(received_) == kMessagesEach; }

  /// Has the shared CQ, and the PD of all the others.
  const Side consumer{{.cq_entries = kSenders * kMessagesEach}};

 private:
  void send_all(std::size_t index) {
    const Side& receiver = receivers_[index];
    for (std::uint64_t message = 0; message < kMessagesEach; ++message) {
      const std::uint64_t id = index * kMessagesEach + message;
      need(receiver.post_receive({receiver.sge(place_of(message))}, id));
      send_filled(senders_[index], id);
    }
  }

  std::deque<Side> earlier_;
  std::deque<Side> receivers_;
  std::deque<Side> senders_;
  std::array<std::uint32_t, kSenders> received_{};
};

TEST(Threads, OnePollsACqThatQpsWithOtherCqsFeed) {
  CqWithSeveralFeeders shared;
  shared.run([&] { shared.check(shared.consumer.await()); });
}

TEST(Threads, OneSleepsOnACqThatQpsWithOtherCqsFeed) {
  CqWithSeveralFeeders shared;
  ibv_cq* cq = shared.consumer.cq;
  shared.run([&] {
    need(ibv_req_notify_cq(cq, 0));
    for (ibv_wc completion{}; ibv_poll_cq(cq, 1, &completion) == 1;) shared.check(completion);
    if (shared.has_all()) return;
    ASSERT_TRUE(becomes_readable(cq->channel->fd, 20s)) << "no event came";
    void* context = nullptr;
    need(ibv_get_cq_event(cq->channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
  });
}

TEST(Threads, SeveralRefillAnSrqAndEachReceiveIsUsedOnce) {
  constexpr std::uint32_t kBatch = 4;
  Side pool;  // Its buffer has a place for each receive.
  ibv_srq_init_attr wanted{.attr = {.max_wr = kSenders * kBatch, .max_sge = 1}};
  ibv_srq* const srq = need(ibv_create_srq(pool.pd, &wanted));
  std::vector<std::atomic<int>> times_used(kSenders * kMessagesEach);

  run_threads(kSenders, [&](std::size_t thread) {
    Side sender{{.pd = pool.pd}};
    Side receiver{{.pd = pool.pd}};
    receiver.make_qp([&](ibv_qp_init_attr_ex& recipe) { recipe.srq = srq; });
    connect_sides(sender, receiver);
    for (std::uint64_t done = 0; done < kMessagesEach; done += kBatch) {
      const std::uint64_t first = thread * kMessagesEach + done;
      for (std::uint64_t id = first; id < first + kBatch; ++id)
        need(receiver.post_receive({pool.sge(place_of(id))}, id));
      for (std::uint64_t id = first; id < first + kBatch; ++id) send_filled(sender, id);
      for (std::uint64_t id = first; id < first + kBatch; ++id) {
        const ibv_wc received = receiver.await();  // In a receive that any thread may have posted.
        ASSERT_EQ(received.status, IBV_WC_SUCCESS);
        ++times_used.at(received.wr_id);
        ASSERT_TRUE(is_filled(pool.bytes(place_of(received.wr_id)), id));
      }
    }
  });
  EXPECT_EQ(std::count(times_used.begin(), times_used.end(), 1), times_used.size());
}

/// A parent domain with a thread domain of its own.
ibv_pd* make_thread_domain(const SharedDevice& device) {
  ibv_td_init_attr no_options{};
  ibv_parent_domain_init_attr wanted{.pd = device.pd,
                                     .td = need(ibv_alloc_td(device.context, &no_options))};
  return need(ibv_alloc_parent_domain(device.context, &wanted));
}

ibv_cq* make_cq_in(ibv_pd* parent) {
  ibv_cq_init_attr_ex wanted{
      .cqe = 256, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent};
  return ibv_cq_ex_to_cq(need(ibv_create_cq_ex(parent->context, &wanted)));
}

/// One thread posts and polls. The other stops the QP, at a later receive in each round.
void flush_while_posting(Options options) {
  options.depth = 128;
  options.buffer_size = 4096;
  for (std::uint64_t stop_at = 0; stop_at < options.depth; stop_at += 4) {
    Side side{options};
    side.connect(side.address());
    std::atomic<bool> is_watching = false;
    std::atomic<std::uint64_t> posted = 0;
    run_threads(2, [&](std::size_t thread) {
      if (thread == 0) {
        is_watching = true;
        while (posted < stop_at && !testing::Test::HasFailure()) std::this_thread::yield();
        return need(side.move_to(IBV_QPS_ERR));
      }
      while (!is_watching) std::this_thread::yield();
      for (; posted < options.depth; ++posted) need(side.post_receive({side.sge({0, 8})}, posted));
      for (std::uint64_t id = 0; id < options.depth; ++id) {
        const ibv_wc flushed = side.await();
        ASSERT_EQ(std::pair(flushed.wr_id, flushed.status), std::pair(id, IBV_WC_WR_FLUSH_ERR));
      }
    });
    ibv_wc extra{};
    ASSERT_EQ(ibv_poll_cq(side.cq, 1, &extra), 0);
    if (testing::Test::HasFailure()) return;
  }
}

TEST(Threads, ReceivesPostedWhileAnotherStopsTheQpAreAllFlushed) {
  const SharedDevice device;
  flush_while_posting({.pd = device.pd});
}

TEST(Threads, ReceivesPostedInAThreadDomainWhileAnotherStopsTheQpAreAllFlushed) {
  const SharedDevice device;
  ibv_pd* const parent = make_thread_domain(device);
  flush_while_posting({.pd = parent, .cq = make_cq_in(parent)});
}

TEST(Threads, EachMovesDataInItsOwnThreadDomain) {
  const SharedDevice device;
  run_threads(kSenders, [&](std::size_t thread) {
    ibv_pd* const parent = make_thread_domain(device);
    ibv_srq_init_attr wanted{.attr = {.max_wr = 4, .max_sge = 1}};
    ibv_srq* const srq = need(ibv_create_srq(parent, &wanted));
    Side a{{.pd = parent, .cq = make_cq_in(parent)}};
    Side b{{.pd = parent, .cq = make_cq_in(parent)}};
    b.make_qp([&](ibv_qp_init_attr_ex& recipe) { recipe.srq = srq; });
    connect_sides(a, b);
    for (std::uint64_t message = 0; message < kMessagesEach; ++message) {
      const auto [sender, receiver] = message % 2 == 0 ? std::pair{&a, &b} : std::pair{&b, &a};
      const std::uint64_t id = thread * kMessagesEach + message;
      need(receiver->post_receive({receiver->sge(place_of(1))}, id));
      send_filled(*sender, id);
      const ibv_wc received = receiver->await();
      ASSERT_EQ(std::pair(received.wr_id, received.status), std::pair(id, IBV_WC_SUCCESS));
      ASSERT_TRUE(is_filled(receiver->bytes(place_of(1)), id));
    }
  });
}

/// Binds the window to one place after another, writes through it and invalidates it.
void write_through_window(Side& writer, Side& owner) {
  ibv_mw* const window = need(ibv_alloc_mw(owner.pd, IBV_MW_TYPE_2));
  ibv_send_wr write{};
  for (std::uint64_t message = 0; message < kMessagesEach; ++message) {
    const Range place = place_of(message);
    const std::uint32_t rkey = window->rkey = ibv_inc_rkey(window->rkey);
    ibv_send_wr bind = owner.request(IBV_WR_BIND_MW);
    bind.bind_mw = {
        window, rkey, {owner.mr, owner.sge(place).addr, place.size, IBV_ACCESS_REMOTE_WRITE}};
    ASSERT_EQ(owner.run(bind, {}), IBV_WC_SUCCESS);

    write = writer.request(IBV_WR_RDMA_WRITE_WITH_IMM, place.offset);
    write.wr.rdma.rkey = rkey;
    fill(writer.bytes(place), message);
    need(owner.post_receive({}));
    ASSERT_EQ(writer.run(write, {writer.sge(place)}), IBV_WC_SUCCESS);
    ASSERT_EQ(owner.await().status, IBV_WC_SUCCESS);
    ASSERT_TRUE(is_filled(owner.bytes(place), message));

    ibv_send_wr invalidate = owner.request(IBV_WR_LOCAL_INV);
    invalidate.invalidate_rkey = rkey;
    ASSERT_EQ(owner.run(invalidate, {}), IBV_WC_SUCCESS);
  }
  write.opcode = IBV_WR_RDMA_WRITE;
  EXPECT_EQ(writer.run(write, {writer.sge(place_of(0))}), IBV_WC_REM_ACCESS_ERR);
}

TEST(Threads, ATypeTwoWindowWorksWhileOthersRegisterMemory) {
  Pair pair;
  pair.connect();
  const auto register_until_stopped = [&](const std::stop_token& stop) {
    std::array<std::uint8_t, 64> memory{};
    // Ever more at once, so that the table of keys has to grow.
    for (std::size_t count = 1; !stop.stop_requested(); count = std::min(2 * count, 2048UL)) {
      std::vector<ibv_mr*> regions(count);
      for (ibv_mr*& region : regions)
        region = need(ibv_reg_mr(pair.b.pd, memory.data(), memory.size(), kAllAccess));
      for (ibv_mr* const region : regions) need(ibv_dereg_mr(region));
    }
  };
  const std::array others{std::jthread{register_until_stopped},
                          std::jthread{register_until_stopped}};
  write_through_window(pair.a, pair.b);
}

}  // namespace
}  // namespace verbs_test
